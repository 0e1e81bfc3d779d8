"""What the loop asks of a model beyond its logits."""

from collections import defaultdict

from torch import Tensor, nn

CLASSES = 10


class Model(nn.Module):
    def role(self, name: str, param: Tensor) -> str:
        """Which of an arm's groups takes the parameter.

        "hidden" matrices go to the method, "outer" ones do not, and "undecayed" is the rest.
        """
        if param.ndim < 2 or name in ("class_token", "positions"):
            return "undecayed"
        return "outer" if name.startswith("head.") or "embedding" in name else "hidden"

    def by_role(self) -> dict[str, dict[str, Tensor]]:
        roles: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, param in self.named_parameters():
            roles[self.role(name, param)][name] = param
        return dict(roles)

    def parameter_counts(self) -> dict[str, int]:
        """All parameters, and those of them in tables with a row for each token."""
        tables = [
            module.weight
            for name, module in self.named_modules()
            if isinstance(module, nn.Embedding) and name != "position_embedding"
        ]
        return {
            "total": sum(param.numel() for param in self.parameters()),
            "embedding": sum(table.numel() for table in tables),
        }

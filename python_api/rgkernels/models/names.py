"""What a parameter's name says about it."""

import re

Path = tuple[str, ...]

# What torch.compile, activation checkpointing and FSDP add to the names below them.
_WRAPPER = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
# What PEFT puts between a layer's name and its own weights.
_PEFT_WRAPPER = re.compile(r"\b(base_layer|original_module|modules_to_save\.[^.]+)\.")
# A parametrization, such as weight_norm, renames the weight that it stands for.
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$|\b(weight)_(?:g|v|orig)$")
_ADAPTER = re.compile(r"lora_?(embedding_)?(a|b|e|up|down)\d?$", re.IGNORECASE)


def _words(pattern: str) -> re.Pattern[str]:
    """Matches whole words of a name in snake case, which a number may follow."""
    return re.compile(rf"(^|_)({pattern})(_|\d*$)", re.IGNORECASE)


BIAS = re.compile(r"bias(es)?(_|\d*$)", re.IGNORECASE)
TABLE = _words(
    r"\w*emb(s|ed|eds|edding|eddings)?|pos|position(al|s)?|w?pe|wte|tokens?|cls|table|latents?"
    r"|queries|prompts?|codebook|registers?|a_log"
)
# A layer called `position_ffn` or `token_mixer` is no table, so a module's name must say more.
TABLE_MODULE = re.compile(
    r"(emb(s|ed|eds|edding|eddings)?\d*|wte|wpe|^shared|codebook|attention_bias)$"
    r"|^emb(ed)?_(tokens?|positions?|in)(_|$)",
    re.IGNORECASE,
)
BUFFER = _words(r"(causal|attn|attention)?mask|tril|running_(mean|var)|inv_freq|(cos|sin)_cached")
EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


def locate(name: str) -> tuple[Path, bool]:
    """The path that a parameter would have in the plain model, and whether it is an adapter.

    An adapter's path is that of the layer which it adapts.
    """
    plain = _PEFT_WRAPPER.sub("", without_wrappers(name))
    path = tuple(_PARAMETRIZED.sub(lambda match: match[1] or match[2], plain).split("."))
    for depth, part in enumerate(path):
        if _ADAPTER.search(part):
            return path[:depth], True
    return path, False

"""Text that both figures print."""


def layer_label(name: str) -> str:
    """The end of a long name says the most."""
    name = name.removesuffix(".weight")
    return name if len(name) < 44 else "…" + name[-42:]

"""What a parameter's name says about it."""

import re
from collections.abc import Container
from typing import NamedTuple

Path = tuple[str, ...]

# What torch.compile, activation checkpointing and FSDP add to the names below them.
_WRAPPER = re.compile(r"\b_(orig_mod|checkpoint_wrapped_module|fsdp_wrapped_module)\.")
# What PEFT puts between a layer's name and its own weights.
_PEFT_WRAPPER = re.compile(r"(?<=\.)(base_layer(?!\.\d)|original_module|modules_to_save\.[^.]+)\.")
# A parametrization, such as weight_norm, renames the weight that it stands for.
_PARAMETRIZED = re.compile(r"\bparametrizations\.(\w+)\.original\d*$|\b(weight)_(?:g|v|orig)$")
_LORA = re.compile(r"lora_?(embedding_)?(a|b|e|up|down)\d?$", re.IGNORECASE)
LORA_OUTPUT = re.compile(r"lora_?(b|up)\d?(\.|$)", re.IGNORECASE)
WEIGHT_NORM_GAIN = ("weight_g", ".original0")


def _words(pattern: str) -> re.Pattern[str]:
    """Matches whole words of a name in snake case, which a number may follow."""
    return re.compile(rf"(^|_)({pattern})(_|\d*$)", re.IGNORECASE)


def _last_word(pattern: str) -> re.Pattern[str]:
    return re.compile(rf"(^|_)({pattern})_?\d*$", re.IGNORECASE)


# For bare parameters, which have no module type to go by.
VECTOR = re.compile(r"bias(es)?(_|\d*$)|^(scale|gain|alpha|gamma|d)$", re.IGNORECASE)
TABLE = _words(
    r"(\w*emb(s|ed|eds|edding|eddings)?|pos|position(al|s)?|[aw]?pe|rel|tokens?|cls|table|latents?"
    r"|queries|prompts?|codebook|registers?|a_log)(?!.*proj)"
)
BUFFER = _last_word(
    r"(causal|attn|attention)?mask|tril|running_(mean|var)|inv_freq|(cos|sin)_cached"
)
EXPERTS = re.compile(r"expert|moe", re.IGNORECASE)

# For a checkpoint's modules. `position_ffn` and `token_mixer` are no tables, so this asks more.
TABLE_MODULE = re.compile(
    r"(emb(s|ed|eds|edding|eddings)?\d*|wte|wpe|^shared|table|codebook|attention_bias)$"
    r"|^emb(ed)?_(tokens?|positions?|in)(_|$)",
    re.IGNORECASE,
)

# For layers whose widths mislead: a head may be as wide as a hidden layer, and attention
# consumes what its projections write.
HEAD = _last_word(r"(?<!pre_)(?<!conv_)(heads?|classifiers?)|logits?|scores?|pred|^decoder")
INNER = _last_word(
    r"attn|attention|mixer|moe|router|experts|expert_gate|merger(_list)?"
    r"|q?kv|w[qkv]|(in|[qkv])_proj(_weight)?"
)
_DECODER = _words(r"dec(oder?)?|up|out(put)?")


def last_word(path: Path) -> str:
    """The attribute that holds a layer, or the list that it is in."""
    return next((part for part in reversed(path) if not part.isdigit()), "")


def running_order(path: Path) -> tuple[bool, list[int]]:
    """A sort key for the order that names imply: by their numbers, and a decoder last."""
    numbers = re.findall(r"\d+", ".".join(path))
    return any(map(_DECODER.search, path)), [int(number) for number in numbers]


def without_numbers(path: Path) -> str:
    return re.sub(r"\d+", "", ".".join(path))


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name)


class Place(NamedTuple):
    """Where a parameter would be in the model without wrappers, adapters and parametrizations."""

    path: Path  # of its layer, or the one that it adapts; a bare parameter is a layer of its own
    attribute: str
    adapter: bool = False


def locate(name: str, adapters: Container[str] = ()) -> Place:
    plain = _PEFT_WRAPPER.sub("", without_wrappers(name))
    path = tuple(_PARAMETRIZED.sub(lambda match: match[1] or match[2], plain).split("."))
    for depth, part in enumerate(path):
        if part in adapters or _LORA.search(part):
            return Place(path[:depth], "weight" if path[-1] == "weight" else part, adapter=True)
    return Place(path[:-1] if path[-1] == "weight" else path, last_word(path))


def locate_module(name: str, adapters: Container[str] = ()) -> Place:
    return locate(f"{name}.weight".removeprefix("."), adapters)

"""Numbers as people read them."""


def duration(seconds: float) -> str:
    """Three digits, in the unit that suits."""
    for unit, size in (("ns", 1e-9), ("us", 1e-6), ("ms", 1e-3), ("s", 1)):
        if seconds < 999.5 * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds:,.0f} s"


def plural(count: int, noun: str) -> str:
    """As in "1 kernel" and "2,000 kernels"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def printable(text: str) -> str:
    """The text with escapes such as `\\x1b` for the characters that a terminal would act on."""
    return "".join(x if x.isprintable() else repr(x)[1:-1] for x in text)

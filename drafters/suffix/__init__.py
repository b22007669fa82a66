"""The suffix drafter: it continues a sequence as its own text and other outputs have continued before."""

from drafters.suffix.drafter import SuffixDrafter
from drafters.suffix.updates import Updates

__all__ = ["SuffixDrafter", "Updates"]

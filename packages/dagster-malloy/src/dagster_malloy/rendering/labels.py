"""Shorten a chart's names so that no two read the same."""

from collections import Counter, defaultdict
from collections.abc import Collection
from os.path import commonprefix

_WIDTHS = (24, 36, 48)
_HEAD = 8
"""How many characters stay before an ellipsis in the middle."""


def shortened(names: Collection[str]) -> dict[str, str]:
    """Return a label for each name. It keeps the name's start, and the words that tell it apart."""
    names = dict.fromkeys(names)
    for width in _WIDTHS:
        labels = _within(names, width)
        counts = Counter(labels.values())
        if len(counts) == len(names):
            break
    return {
        name: f"{labels[name]} ({place})" if counts[labels[name]] > 1 else labels[name]
        for place, name in enumerate(names, 1)
    }


def _within(names: Collection[str], width: int) -> dict[str, str]:
    labels = {name: name if len(name) <= width else f"{name[: width - 1]}…" for name in names}
    alike = defaultdict(list)
    for name, label in labels.items():
        alike[label].append(name)
    room = width - _HEAD - 1
    for group in alike.values():
        if len(group) > 1 and room > _HEAD:
            shared = commonprefix(group)  # noqa: RUF071 (these are no paths)
            word = max(shared.rfind(" ") + 1, len(shared) - room // 2)
            ends = _within([name[word:] for name in group], room)
            labels |= {name: f"{name[:_HEAD]}…{ends[name[word:]]}" for name in group}
    return labels

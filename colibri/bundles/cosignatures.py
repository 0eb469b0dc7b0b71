"""The cosignatures of a bundle or a proof: selecting them for export, and checking them."""

from collections.abc import Callable, Sequence

import msgspec

from colibri.bundles.format import parse_hashes
from colibri.bundles.report import BundleReport
from colibri.core import tree
from colibri.core.errors import BadProof
from colibri.core.notes import TreeHead
from colibri.witness.bounds import WitnessCheck, Witnessed
from colibri.witness.cosignatures import Cosigned

NumberedLine = tuple[int, bytes]


class CosignatureFilter:
    """Keep each cosigner's last cosignature, and those that bound a selected event."""

    def __init__(self) -> None:
        self._deferred: dict[str, NumberedLine] = {}
        self._covered_sizes: dict[str, int] = {}
        self._last_selected_seq = 0

    def filter_lines(
        self, lines: list[NumberedLine], cosignatures: dict[int, tuple[str, int]]
    ) -> list[NumberedLine]:
        """Return the lines to write now. `cosignatures` maps a `seq` to its cosigner and size."""
        output: list[NumberedLine] = []
        for line in lines:
            if line[0] in cosignatures:
                cosigner, size = cosignatures[line[0]]
                is_upper_bound = self._covered_sizes.get(cosigner, 0) <= self._last_selected_seq
                self._covered_sizes[cosigner] = size
                if not is_upper_bound:
                    self._deferred[cosigner] = line
                    continue
            else:
                self._last_selected_seq = line[0]
            output += [*self.flush_lines(), line]
        return output

    def flush_lines(self) -> list[NumberedLine]:
        lines, self._deferred = sorted(self._deferred.values()), {}
        return lines


def make_prefix_test(
    size: int, root: bytes, proof: Sequence[str] | None
) -> Callable[[TreeHead], bool]:
    """Return a predicate: whether `proof` links a tree head to the tree with `size` and `root`."""

    def is_prefix(head: TreeHead) -> bool:
        try:
            tree.check_consistency(head.size, head.root, size, root, parse_hashes([*(proof or ())]))
        except BadProof:
            return False
        return True

    return is_prefix


def finish_file_check(
    check: WitnessCheck,
    head: TreeHead,
    cosignatures: list[Cosigned] | None,
    exported_at: str | None = None,
) -> Witnessed:
    """Add the `cosignatures` of a file whose verified checkpoint is `head`, and finish `check`."""
    for cosigned in cosignatures or ():
        check.add_upper_bounds(
            cosigned, make_prefix_test(head.size, head.root, cosigned.consistency_proof)
        )
    return check.finish_check(require_all=True, exported_at=exported_at)


def add_witnessed_fields(report: BundleReport, check: WitnessCheck, witnessed: Witnessed) -> None:
    for name, value in msgspec.structs.asdict(witnessed).items():
        setattr(report, name, value)
    report.intervals = check.list_intervals()

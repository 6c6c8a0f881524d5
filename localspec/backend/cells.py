"""What each sequence of a KV cache holds, and which of its cells it shares with others."""

from collections.abc import Collection

from localspec.contracts.saving import ImageSpan


class Cells:
    """Cells are shared only by copying a whole sequence, so two sequences share a prefix and nothing else."""

    def __init__(self, sequences: int) -> None:
        self.tokens: list[list[int]] = [[] for _ in range(sequences)]
        self.images: list[list[ImageSpan]] = [[] for _ in range(sequences)]  # the last may be only begun
        self._shared: list[dict[int, int]] = [{} for _ in range(sequences)]  # the prefix's length, by the other one

    def position(self, sequence: int, length: int) -> int:
        """Of what follows that many cells, which must not end inside an image."""
        images = self.images[sequence]
        return length - sum(at.cells - at.positions for at in images if at.start < length) if images else length

    def outside_images(self, sequence: int, length: int) -> int:
        """The length, or less: an image's cells can share a position, and depend on later ones."""
        return next((at.start for at in self.images[sequence] if at.start < length < at.start + at.cells), length)

    def truncate(self, sequence: int, length: int) -> None:
        del self.tokens[sequence][length:]
        if images := self.images[sequence]:
            self.images[sequence] = [image for image in images if image.start < length]
        for other, shared in list(self._shared[sequence].items()):
            if length < shared:
                self._share(sequence, other, length)

    def copy(self, source: int, destination: int) -> None:
        self.truncate(destination, 0)
        self.tokens[destination] += self.tokens[source]
        self.images[destination] = self.images[source].copy()
        for other, shared in list(self._shared[source].items()):
            self._share(destination, other, shared)
        self._share(destination, source, len(self.tokens[source]))

    def used(self, sequences: Collection[int] | None = None) -> int:
        """A shared cell is counted for the first sequence that has it."""
        total = 0
        counted: list[int] = []
        for sequence in range(len(self.tokens)) if sequences is None else sequences:
            total += len(self.tokens[sequence])
            if shared := self._shared[sequence]:
                total -= max([shared.get(other, 0) for other in counted], default=0)
                counted.append(sequence)
        return total

    def _share(self, first: int, second: int, length: int) -> None:
        for one, other in (first, second), (second, first):
            if length:
                self._shared[one][other] = length
            else:
                self._shared[one].pop(other, None)

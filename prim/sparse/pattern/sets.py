"""Sets of inputs, each stored once. An array of their numbers says what each entry depends on."""

import numpy as np

from prim.graph.index_maps import narrowest
from prim.sparse import limits

# The numbers of two empty sets: of an entry that is always 0, and of any other constant.
ZERO, CONSTANT = 0, 1


def _is_new(keys: np.ndarray) -> np.ndarray:
    found = np.ones(len(keys), bool)
    found[1:] = keys[1:] != keys[:-1]
    return found


def _sorted_once(keys: np.ndarray) -> np.ndarray:
    keys = np.sort(keys)
    return keys[_is_new(keys)]


def _runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of equal keys starts, and its length."""
    edges = np.append(_is_new(keys), True).nonzero()[0]
    return edges[:-1], edges[1:] - edges[:-1]


def _written(array: np.ndarray, start: int, new: np.ndarray) -> np.ndarray:
    if start + len(new) > len(array):
        array = np.concatenate(
            [array[:start], np.empty((start + 2 * len(new), *new.shape[1:]), array.dtype)]
        )
    array[start : start + len(new)] = new
    return array


class Sets:
    """Input i alone is set number i + 2.

    A set is a list of words, each with a bit for 64 inputs, and is known by a hash of 128 bits.
    """

    def __init__(self, inputs: int) -> None:
        self.inputs, self.largest, self._count, self._full = inputs, 1, inputs + 2, -1
        self._salts = np.random.default_rng(0).integers(0, 2**64, (inputs // 64 + 1, 2), np.uint64)
        self._places, shifts = np.divmod(np.arange(inputs), 64)  # of each word among all the inputs
        self._words = np.uint64(1) << shifts.astype(np.uint64)
        self._ends = np.r_[0, 0, np.arange(inputs + 1)]  # set k's words end where the next's start
        self._sizes = np.r_[0, 0, np.ones(inputs, int)]
        self._hashes = np.pad(self._hashed(self._places, self._words), [(2, 0), (0, 0)])
        self._numbers: dict[bytes, int] = {}  # by a set's hash
        self._unions: dict[bytes, int] = {}  # by the sum of the hashes of the sets in it

    def _hashed(self, places: np.ndarray, words: np.ndarray) -> np.ndarray:
        x = words[:, None] ^ self._salts[places]
        for factor in 0xBF58476D1CE4E5B9, 0x94D049BB133111EB:  # SplitMix64
            x = (x ^ x >> np.uint64(29)) * np.uint64(factor)
        return x ^ x >> np.uint64(32)

    def sizes(self, numbers: np.ndarray) -> np.ndarray:
        return self._sizes[numbers]

    def _words_of(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each word of each set in a vector: the set's place there, and where it is stored."""
        counts = self._ends[numbers + 1] - self._ends[numbers]
        if counts.sum() > limits.LARGEST // 8:
            raise limits.TooFull(int(self.sizes(numbers).sum()))
        owners = np.repeat(np.arange(len(numbers)), counts)
        offsets = self._ends[numbers] - (np.cumsum(counts) - counts)
        return owners, offsets[owners] + np.arange(len(owners))

    def members(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each member of each set in a vector: the set's place there, and that input."""
        owners, stored = self._words_of(numbers)
        counts, words = np.bitwise_count(self._words[stored]).astype(int), self._words[stored]
        found, to = np.repeat(64 * self._places[stored], counts), np.cumsum(counts) - counts
        while len(words):  # each word gives up its lowest bit
            rest = words & words - np.uint64(1)
            found[to] += np.bitwise_count((words ^ rest) - np.uint64(1))
            words, to = rest[rest != 0], to[rest != 0] + 1
        return np.repeat(owners, counts), found

    def components(self, rows: np.ndarray) -> tuple[int, np.ndarray]:
        """Of the square matrix whose rows are these sets: (how many, that of each row)."""
        from scipy.sparse import coo_array, csgraph  # slow to import

        distinct, places = np.unique(rows, return_inverse=True)
        owners, columns = self.members(distinct)
        (filled,) = np.nonzero(rows > CONSTANT)
        edges = np.r_[filled, columns], len(rows) + np.r_[places[filled], owners]
        graph = coo_array((np.ones(len(edges[0]), bool), edges), (len(rows) + len(distinct),) * 2)
        count, labels = csgraph.connected_components(graph, directed=False)
        return count, labels[: len(rows)]

    def union(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Entry by entry, of arrays that broadcast."""
        found = np.maximum(a, b)
        if (differ := (a != b) & (np.minimum(a, b) > CONSTANT)).any():
            found, count = np.array(found), int(differ.sum())
            pairs = np.stack([np.minimum(a, b)[differ], found[differ]], 1)
            found[differ] = self.by_group(np.arange(2 * count) // 2, pairs.ravel(), count)
        return narrowest(np.asarray(found))

    def over(self, x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
        """The union along some axes, which keep size 1."""
        if not (axes := tuple(axis for axis in axes if x.shape[axis] != 1)):
            return x
        found = x.max(axes, keepdims=True, initial=ZERO)
        if not ((x > CONSTANT) & (x != found)).any():
            return narrowest(found)
        groups = np.broadcast_to(np.arange(found.size).reshape(found.shape), x.shape)
        return narrowest(self.by_group(groups.ravel(), x.ravel(), found.size).reshape(found.shape))

    def by_group(self, groups: np.ndarray, numbers: np.ndarray, count: int) -> np.ndarray:
        """The union of the sets in each of `count` groups."""
        found, is_set = np.zeros(count, np.int32), numbers > CONSTANT
        found[groups[numbers == CONSTANT]] = CONSTANT
        keys = _sorted_once(groups[is_set].astype(np.int64) << 32 | numbers[is_set])
        groups, numbers = keys >> 32, keys & 2**32 - 1
        found[groups] = numbers
        found[groups[numbers == self._full]] = self._full
        starts, lengths = _runs(groups)
        if not (is_open := (lengths > 1) & (found[groups[starts]] != self._full)).any():
            return found
        sums = np.add.reduceat(self._hashes[numbers], starts)[is_open].view("V16").ravel().tolist()
        runs = zip(sums, np.flatnonzero(is_open).tolist())
        if new := {key: run for key, run in runs if key not in self._unions}:
            order = np.full(len(starts), -1)
            order[list(new.values())] = np.arange(len(new))
            is_new = (order := np.repeat(order, lengths)) >= 0
            self._unions.update(zip(new, self._united(order[is_new], numbers[is_new])))
        found[groups[starts[is_open]]] = list(map(self._unions.__getitem__, sums))
        return found

    def _united(self, groups: np.ndarray, numbers: np.ndarray) -> list[int]:
        owners, stored = self._words_of(numbers)
        order = np.argsort(keys := groups[owners] << 32 | self._places[stored], kind="stable")
        firsts = _runs(keys := keys[order])[0]
        words, keys = np.bitwise_or.reduceat(self._words[stored[order]], firsts), keys[firsts]
        (starts, counts), places = _runs(keys >> 32), keys & 2**32 - 1
        hashes = np.add.reduceat(self._hashed(places, words), starts)
        sizes = np.add.reduceat(np.bitwise_count(words), starts, dtype=int)
        first, found, is_new = self._count, list[int](), np.zeros(len(sizes), bool)
        for k, key in enumerate(hashes.view("V16").ravel().tolist()):
            found.append(self._numbers.setdefault(key, self._count))
            if found[-1] == self._count:
                is_new[k], self._count = True, self._count + 1
        end, is_kept = self._ends[first], np.repeat(is_new, counts)
        self._words = _written(self._words, end, words[is_kept])
        self._places = _written(self._places, end, places[is_kept])
        self._ends = _written(self._ends, first + 1, end + np.cumsum(counts[is_new]))
        self._sizes = _written(self._sizes, first, sizes[is_new])
        self._hashes = _written(self._hashes, first, hashes[is_new])
        self.largest = max(self.largest, int(sizes.max()))
        self._full = found[sizes.argmax()] if sizes.max() == self.inputs else self._full
        if self._ends[self._count] > limits.LARGEST // 4:
            raise limits.TooFull(int(self._ends[self._count]))
        return found

"""What a check found."""

import html
from dataclasses import asdict, dataclass
from typing import Any

from prim.checking.boundaries import Tie


@dataclass(frozen=True)
class Mismatch:
    """The entry of a derivative that is furthest from its reference."""

    input: str
    entry: tuple[int, ...]
    got: complex
    expected: complex

    def __str__(self) -> str:
        values = f"got {self.got:.9g}, expected {self.expected:.9g}"
        return f"input {self.input}, entry {self.entry}: {values}"


@dataclass(frozen=True)
class Row:
    """One comparison. `status` is "ok", "failed" or "unavailable"."""

    op: str
    mode: str
    order: int
    reference: str
    status: str
    error: float | None = None  # the largest difference, relative to the largest entry
    rule: str | None = None
    mismatch: Mismatch | None = None
    note: str = ""

    @property
    def detail(self) -> str:
        parts = (self.rule and f"rule {self.rule}", self.mismatch, self.note)
        return "; ".join(str(part) for part in parts if part)

    def __str__(self) -> str:
        against = self.reference and f", against {self.reference}"
        return f"{self.op}: order {self.order}, {self.mode}{against}: {self.detail}"


@dataclass(frozen=True)
class Report:
    """The result of `prim.check`. It prints as a table, followed by its `ties`."""

    name: str
    rows: tuple[Row, ...]
    ties: tuple[Tie, ...] = ()

    @property
    def failures(self) -> tuple[Row, ...]:
        """The comparisons that failed, the one nearest the cause first."""
        failed = (row for row in self.rows if row.status == "failed")
        return tuple(sorted(failed, key=lambda row: (row.op == self.name, row.order)))

    def _unchecked(self) -> list[int]:
        orders = {row.order for row in self.rows if row.mode in ("rev", "fwd")}
        checked = {r.order for r in self.rows if r.mode in ("rev", "fwd") and r.status == "ok"}
        return sorted(orders - checked)

    @property
    def ok(self) -> bool:
        """Whether nothing failed, and every order had a reference to be compared with."""
        return not self.failures and not self._unchecked()

    def __bool__(self) -> bool:
        return self.ok

    def _verdict(self) -> str:
        if self.failures:
            return f"FAILED {self.failures[0]}"
        if unchecked := self._unchecked():
            return f"NOT CHECKED {self.name}: no reference is available at order {unchecked[0]}"
        return f"ok {self.name}"

    def raise_if_failed(self) -> None:
        """Raise an `AssertionError` that shows the worst entry, unless the report is ok."""
        if not self.ok:
            raise AssertionError(f"{self._verdict()}\n\n{self._table()}")

    def to_dict(self) -> dict[str, Any]:
        """The report as plain data that JSON can hold."""
        rows = [asdict(row) for row in self.rows]
        for row in rows:
            row["error"] = _plain(row["error"])
            for key in ("got", "expected") if row["mismatch"] else ():
                row["mismatch"][key] = _plain(row["mismatch"][key])
        ties = list(map(asdict, self.ties))
        return {"op": self.name, "ok": self.ok, "rows": rows, "ties": ties}

    def _cells(self) -> list[list[str]]:
        error = lambda row: "" if row.error is None else f"{row.error:.0e}"
        body = [
            [r.op, str(r.order), r.mode, r.reference, error(r), r.status, r.detail]
            for r in self.rows
        ]
        return [["op", "order", "mode", "reference", "error", "status", ""], *body]

    def _table(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells)]
        lines = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
        return "\n".join([*lines, *map(str, self.ties)])

    def __repr__(self) -> str:
        return f"{self._table()}\n{self._verdict()}"

    def _repr_html_(self) -> str:
        # Translucent tints leave the theme's own text colour readable, light or dark.
        tints = {"ok": "#2da44e22", "failed": "#cf222e44", "unavailable": "#bf870033"}
        head, *body = self._cells()

        def line(tag: str, cells: list[str], tint: str) -> str:
            style = "text-align:left;padding:0.2em 0.6em"
            inner = "".join(f'<{tag} style="{style}">{html.escape(c)}</{tag}>' for c in cells)
            return f'<tr style="background:{tint}">{inner}</tr>'

        lines = [line("td", cells, tints[row.status]) for cells, row in zip(body, self.rows)]
        table = f'<table style="color:inherit">{line("th", head, "none")}{"".join(lines)}</table>'
        ties = "".join(f"<p>{html.escape(str(tie))}</p>" for tie in self.ties)
        return f"<p><b>{html.escape(self._verdict())}</b></p>{table}{ties}"


def _plain(number: Any) -> Any:
    """JSON has no NaN, infinity or complex number."""
    finite = number is None or (isinstance(number, float) and abs(number) < float("inf"))
    return number if finite else str(number)

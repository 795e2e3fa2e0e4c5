"""Which value is white. Only the whole set can tell, since one image may just be dark."""

import numpy as np

from arena.errors import require
from arena.notices import notice

# A bicubic resize overshoots at sharp edges only, whereas a normalisation moves many pixels far.
_MOST_OVERSHOOT, _MEAN_OVERSHOOT = 0.3, 0.025
# Each key is the white of a number type. A set whose peak is at most the value does not fill it.
# Sensors often put 10 to 14 bits into 16, whereas bytes are nearly always meant as they are.
_DIM = {1: 0.1, 255: 32, 65535: 2**14}


class Depth:
    """Measure all pixels, then call `settle`. If it returns a remark, convert them again."""

    def __init__(self) -> None:
        self._peaks: dict[int, float] = {}
        self._whites: dict[int, int] = {}
        self._has_fractions = False

    def measure(self, values: np.ndarray) -> int:
        """Note their peak, and return their type's white: 1 for fractions, else 255 or 65535."""
        require(
            values.dtype.kind in "buif",
            f"pixels must be numbers, not {values.dtype}; give images of one size as one array",
        )
        low, high = float(values.min()), float(values.max())
        if values.dtype.kind == "u" and values.dtype.itemsize == 2:
            top = 65535
        elif values.dtype.kind in "ui" or (high > 1 and np.array_equal(values, values.round())):
            top = 255
        else:
            top = 1
            self._has_fractions = self._has_fractions or not np.isin(values, (0, 1)).all()
        excess = max(-low, high - top)
        is_slight = top == 1 and excess <= _MOST_OVERSHOOT
        require(
            excess <= 0
            or (is_slight and abs(values - values.clip(0, 1)).mean() <= _MEAN_OVERSHOOT),
            f"pixels run from {low:.4g} to {high:.4g}; give whole numbers from 0 to 255, uint16, "
            "or floats from 0 to 1, without normalisation",
        )
        self._peaks[top] = max(high, self._peaks.get(top, 0))
        return top

    def to_bytes(self, values: np.ndarray, top: int | None = None) -> np.ndarray:
        """`top` is what `measure` gave for the array that these values are from."""
        top = top or self.measure(values)
        white = self._whites.get(top, top)
        if values.dtype == np.uint8 and white == 255:
            return values
        scaled: np.ndarray = np.rint(values * np.float32(255 / white)).clip(0, 255)
        return scaled.astype(np.uint8)

    def settle(self) -> str:
        """Choose the white for numbers that leave most of their type unused, and say so."""
        remarks = []
        for top, peak in self._peaks.items():
            if 0 < peak <= _DIM[top]:
                require(
                    top > 1,
                    f"The pixels run only from 0 to {peak:.2g}, which is nearly black. Were they "
                    "divided twice? Give floats in which white is 1",
                )
                # Counts such as 0 to 16 end on a power of two, and bits just below one.
                whole = int(peak)
                white = whole if whole.bit_count() == 1 else 2 ** whole.bit_length() - 1
                self._whites[top] = white
                remarks.append(f"No pixel is above {whole} of {top}, so {white} is read as white")
        if 255 in self._peaks and self._peaks.get(1) and not self._has_fractions:
            self._whites[1] = self._whites.get(255, 255)
            remarks.append("Images of only 0 and 1 are read as dark, on the scale of the others")
        if remark := ". ".join(remarks):
            notice(remark)
        return remark

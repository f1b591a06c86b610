"""Save and restore a model, its optimizer, the step and the random streams.

These functions need the ``safetensors`` package, from towercore's ``checkpoint`` extra.

File format
-----------
This is version 1. The file is [safetensors](https://github.com/huggingface/safetensors), so other
tools can read it. It has these tensors:

- ``model/PATH`` is a parameter.
- ``optimizer/MOMENT/PATH`` is a moment of a parameter that has been updated. MOMENT is
  ``velocity``, or ``first_moment`` and ``second_moment``.
- ``extra``, ``extra['key'][0]``, ``extra.field`` and so on are the arrays of `extra`. A name that
  would repeat ends in ``#`` and a number.

Bools, integers, float16, float32 and float64 are stored as such, little-endian, and other dtypes as
flat bytes. Every fixed-size dtype of NumPy and ml_dtypes comes back, with its fields and byte
order. One of no bytes, such as ``V0``, is refused.

The metadata has ``format``, which is ``towercore``, and ``version``, ``manifest`` and the
manifest's ``crc32``. A checksum is zlib's CRC-32 in eight hexadecimal digits. It detects damage,
but not forgery. The manifest is standard JSON, and the whole header takes at most 100 MB. The
manifest has these keys:

- ``step`` is the strategy's step.
- ``random`` has its ``seed``; ``counts``, with ``[tower, path, count]`` for the generators that
  layers have taken in this step; and ``generators``, with ``[tower, state]`` for the towers' own
  PCG64 generators.
- ``is_unscoped`` is present and true if a model was saved alone, outside any scope, at step 0. The
  step and the seed are then those of no run.
- ``optimizer`` is null, or has the names of the ``moments``, the ``learning_rate``, the other
  ``options``, and under ``updates`` each parameter's number of updates. Files of releases 0.1 and
  0.2 lack ``options``.
- ``extra`` is the structure of `extra`, as described below.
- ``tensors`` has each tensor's ``dtype``, ``shape`` and ``crc32``. ``dtype`` is NumPy's
  ``dtype.str``, the ``repr`` of ``dtype.descr`` for a record, or ``ml_dtypes.NAME``. Where that
  cannot say everything, as for a big-endian array or a bfloat16 field, ``exact_dtype`` describes
  the dtype: a name, or a ``base`` with a ``shape``, a ``byteorder`` or ``fields``. A reader that
  ignores it gets little-endian values or raw bytes.

In ``extra``, None, bools, integers, finite floats and strings stand for themselves. Anything else
is an object with a ``kind``:

- ``array`` and ``scalar`` name a ``tensor``.
- ``bytes`` has ``text`` in hexadecimal. ``complex``, and ``float`` for NaN and infinities, have
  Python's ``repr`` there.
- ``list`` and ``tuple`` have ``items``. Those of ``dict`` and ``ordered`` are pairs of a key and a
  value, and those of ``sparse`` are the indices, the values and the dense shape.
- ``named``, ``dataclass`` and ``enum`` have ``items`` and a ``type``, which is the module, the
  class's name and, for the first two, the names of the fields.
"""

from towercore.checkpoint._state import load, load_weights, save

__all__ = ["load", "load_weights", "save"]

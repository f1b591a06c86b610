from typing import Any

import numpy as np

def native(dtype: np.dtype[Any]) -> np.dtype[Any]: ...

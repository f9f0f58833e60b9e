"""Array types that all layers share.

Axes, here and everywhere: B cases, K `rules.taxonomy.leaves`, V `rules.trait_values`, D features.
"""

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]
type Mask = NDArray[np.bool_]
type Indices = NDArray[np.intp]

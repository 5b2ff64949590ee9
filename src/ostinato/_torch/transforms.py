"""A way past `torch.func`'s transforms, for bookkeeping that dispatch modes should still see."""

import torch

untransformed = torch._C._DisableFuncTorch

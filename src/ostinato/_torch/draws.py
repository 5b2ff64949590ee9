"""Private names for standing in for random operators."""

import torch

#: A way past `torch.func`'s transforms, for bookkeeping that dispatch modes should still see.
untransformed = torch._C._DisableFuncTorch
#: `(condition, message)` raises `RuntimeError` unless the one element of `condition` is true.
assert_true = torch.ops.aten._assert_async.msg

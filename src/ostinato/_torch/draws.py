"""Private names for replacing random operators with Philox draws."""

import torch

#: A context without `torch.func`'s transforms, for bookkeeping that dispatch modes should see.
untransformed = torch._C._DisableFuncTorch
#: `(condition, message)` raises `RuntimeError` unless the one element of `condition` is true.
assert_true = torch.ops.aten._assert_async.msg

"""`torchrun` itself, but its processes are forks, which need not import PyTorch again."""

import sys

from torch.distributed.run import main

main(["--start-method=fork", "--run-path", *sys.argv[1:]])

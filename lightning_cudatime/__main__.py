import sys

from lightning_cudatime.cli import main

sys.exit(main())

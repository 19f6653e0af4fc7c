import sys

from prm_cli.main import main

sys.exit(main())

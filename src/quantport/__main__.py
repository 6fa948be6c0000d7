import sys

from quantport.cli import main

sys.exit(main())

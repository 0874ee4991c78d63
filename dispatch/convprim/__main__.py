import sys

from convprim.cli import main

sys.exit(main())

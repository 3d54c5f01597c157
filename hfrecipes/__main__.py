"""`python -m hfrecipes`."""

from hfrecipes.cli import main

raise SystemExit(main())

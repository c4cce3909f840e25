"""`python -m lifemem_local.cli`, for where the script is not on the path."""

from lifemem_local.cli.main import main

main()

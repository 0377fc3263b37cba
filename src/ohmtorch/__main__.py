"""`python -m ohmtorch` is the `ohmtorch` command."""

from ohmtorch.cli import main

if __name__ == "__main__":
    main()

"""`python -m workbench.recipes.images RUN FILE...` names the class of each file."""

import argparse
import sys
from collections.abc import Sequence

import workbench as wb
from workbench.recipes.images.classifier import Classifier


def main(argv: Sequence[str] | None = None) -> int:
    """Print a line for each file, and go on past one that cannot be read."""
    parser = argparse.ArgumentParser(
        "python -m workbench.recipes.images", description="Name the class of picture files."
    )
    parser.add_argument("run", help="a run of `workbench train images`, or its classifier folder")
    parser.add_argument("files", nargs="+", metavar="file")
    arguments = parser.parse_args(argv)
    try:
        classifier = Classifier.load(arguments.run)
    except wb.CheckpointError as error:
        print(error, file=sys.stderr)
        return 1
    status = 0
    for file in arguments.files:
        try:
            name, probability = classifier.predict(file)
            print(f"{file}\t{name}\t{probability:.3f}")
        except wb.DataError as error:
            print(error, file=sys.stderr)
            status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())

import argparse
import importlib
import platform
import sys

from scripts.platforms import tools


def main() -> None:
    parser = argparse.ArgumentParser(prog="check-platform", description="Check another platform from this Linux one.")
    parser.add_argument("name", choices=["windows", "vulkan", "cuda", "macos"])
    parser.add_argument("tests", nargs=argparse.REMAINDER, help="for pytest, in place of the check's own list")
    options = parser.parse_args()
    name = options.name
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        sys.exit("These checks run on x86-64 Linux. On the platform itself, run scripts/test.")
    module = importlib.import_module(f"scripts.platforms.{name}")
    tools.WORK.mkdir(parents=True, exist_ok=True)
    module.check(options.tests)
    if not options.tests:
        print(f"\nThe {name} check passed.\nShown: {module.SHOWN}\nNot shown: {module.NOT_SHOWN}")


try:
    main()
except KeyboardInterrupt:
    sys.exit("Interrupted. The next run goes on with what was built.")

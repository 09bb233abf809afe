"""Checks that this Python can run `make gpu`, and prints the cure if it cannot."""

import importlib
import platform
import sys

# Each distribution that the package, its build or its tests need, and the module to import.
NEEDS = {
    "torch": "torch",
    "pytorch-lightning": "pytorch_lightning",
    "fsspec": "fsspec",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "nvidia-ml-py": "pynvml",
    "packaging": "packaging",
    "psutil": "psutil",
    "rich": "rich",
    "setuptools": "setuptools",
    "pybind11": "pybind11",
    "cmake": "cmake",
    "ninja": "ninja",
    "pytest": "pytest",
    "pytest-timeout": "pytest_timeout",
    "pytest-xdist": "xdist",
}


def import_errors(needs: dict[str, str]) -> dict[str, Exception]:
    """By the distribution to bring, which may be one that a dependency needs in turn."""
    errors = {}
    for distribution, module in needs.items():
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            missing = error.name.partition(".")[0]
            known = {module: name for name, module in needs.items()}
            errors[known.get(missing, missing)] = error
        except Exception as error:  # noqa: BLE001
            errors[distribution] = error
    return errors


def cure(distributions: list[str]) -> str:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    return (
        "In a clone on a machine with a network, run the command below. Then copy wheels/ here.\n"
        f'  make wheels FOR={version} ARCH={platform.machine()} MISSING="{" ".join(distributions)}"'
    )


def main() -> None:
    if errors := import_errors(NEEDS):
        for distribution, error in errors.items():
            print(f"{distribution} does not import: {type(error).__name__}: {error}")
        sys.exit(cure(list(errors)))
    importlib.import_module("pytorch_lightning").Trainer(logger=False)
    print("Every dependency imports, and a Trainer can be built.")


if __name__ == "__main__":
    main()

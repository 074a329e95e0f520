"""conda_install.py SPEC DIRECTORY installs a conda-forge package.

It is a separate process, since rattler needs the event loop and its threads can crash an exiting interpreter.
"""

import asyncio
import os
import sys

import rattler


async def install_package(spec: str, prefix: str) -> None:
    records = await rattler.solve(["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


if __name__ == "__main__":
    asyncio.run(install_package(*sys.argv[1:]))
    os._exit(0)

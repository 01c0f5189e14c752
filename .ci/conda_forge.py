"""Install programs that Debian has only in older versions: `conda_forge.py FOLDER nodejs=22`."""

import asyncio
import sys

from rattler import VirtualPackage, install, solve


async def main(folder: str, *wanted: str) -> None:
    packages = await solve(["conda-forge"], wanted, virtual_packages=VirtualPackage.detect())
    await install(packages, folder, show_progress=False)


asyncio.run(main(*sys.argv[1:]))

"""How long a warm image sandbox takes to run its first command: `./dev python -m bench.image_start [--quick]`."""

import argparse
import os
import statistics
import time
from multiprocessing.connection import Connection

from bench.measure import open_local_cli
from evalfleet.processes import start_process
from tests.support.cli import Cli
from tests.support.containers import open_slot, run_script
from tests.support.images import ImageRegistry, create_layer, create_shell_layer


def measure_images(cli: Cli, images: dict[str, str], round_count: int) -> None:
    os.environ["PATH"] = cli.env["PATH"]
    os.environ["EVALFLEET_SCRATCH"] = str(cli.directory / "scratch")
    with open_slot(cli, None) as slot:
        for name, image in images.items():
            start_seconds, release_seconds = [], []
            for _ in range(1 + round_count):  # the first round pulls the image
                start_time = time.perf_counter()
                with slot.open_sandbox(image=image) as sandbox:
                    run_script(sandbox, ":")
                    start_seconds.append((end_time := time.perf_counter()) - start_time)
                release_seconds.append(time.perf_counter() - end_time)
            start, release = (statistics.median(seconds[1:]) * 1000 for seconds in (start_seconds, release_seconds))
            print(f"{name:<36}start {start:6.1f} ms   release {release:6.1f} ms   (medians)", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    round_count, layer_count, files_per_layer = (10, 10, 100) if parser.parse_args().quick else (200, 50, 2000)
    with open_local_cli() as cli, ImageRegistry(cli.directory / "registry") as registry:
        layers = [
            create_layer({f"usr/share/{layer}/{index}": "x" * 10_000 for index in range(files_per_layer)})
            for layer in range(layer_count)
        ]
        description = (
            f"{layer_count} layers, {layer_count * files_per_layer:,} files, {layer_count * files_per_layer // 100} MB"
        )
        images = {
            "1 layer, a shell": registry.push_image("small:1", [create_shell_layer()]),
            description: registry.push_image("large:1", [create_shell_layer(), *layers]),
        }

        def run_slot(_: Connection) -> None:
            measure_images(cli, images, round_count)

        raise SystemExit(start_process(run_slot).wait())


if __name__ == "__main__":
    main()

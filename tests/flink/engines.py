"""The two programs that run a pipeline file."""

import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from case import CaseFailed
from servers import TOOLS

from sources import Database

LAUNCHER = Path(__file__).parent / "RunPipelines.java"
PATIENCE_SECONDS = 180
QUIET_CHECKPOINTS = 8

CatchUp = Callable[[], None]
"""Returns once the warehouse has all that the database has, or raises PipelineFailed."""


class PipelineFailed(CaseFailed):
    pass


class Engine(Protocol):
    def run(self, pipeline: Path, database: Database, warehouse: Path) -> AbstractContextManager[CatchUp]: ...


@dataclass
class Inlet:
    program: Path

    @contextmanager
    def run(self, pipeline: Path, database: Database, warehouse: Path) -> Iterator[CatchUp]:
        def catch_up() -> None:
            command = [str(self.program), "run", str(pipeline), "--once", "--take-over"]
            try:
                result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
            except subprocess.TimeoutExpired:
                raise CaseFailed(f"inlet did not end in {PATIENCE_SECONDS} seconds") from None
            if result.returncode != 0:
                raise PipelineFailed(result.stderr.strip())

        yield catch_up


@dataclass
class Flink:
    jvm: subprocess.Popen[str]

    @contextmanager
    def run(self, pipeline: Path, database: Database, warehouse: Path) -> Iterator[CatchUp]:
        self.ask(f"start {pipeline}")
        try:
            yield lambda: self.catch_up(database, warehouse)
        finally:
            self.ask("stop")

    def catch_up(self, database: Database, warehouse: Path) -> None:
        """Flink does not say when it has caught up. We take it so when several checkpoints in a row write nothing."""
        deadline, quiet, files = time.monotonic() + PATIENCE_SECONDS, 0, set[Path]()
        while quiet < QUIET_CHECKPOINTS:
            if time.monotonic() > deadline:
                raise CaseFailed(f"Flink did not catch up in {PATIENCE_SECONDS} seconds")
            time.sleep(0.4)
            answer = self.ask("checkpoint")
            if answer == "finished":
                return
            earlier, files = files, set(warehouse.glob("*/*/*/*"))
            quiet = quiet + 1 if answer == "ok" and files == earlier and database.has_sent_all() else 0

    def ask(self, request: str) -> str:
        assert self.jvm.stdin and self.jvm.stdout
        print(request, file=self.jvm.stdin, flush=True)
        answer: str = self.jvm.stdout.readline().strip()
        if not answer:
            raise RuntimeError("Flink's JVM has ended")
        if answer.startswith("failed "):
            raise PipelineFailed(answer.removeprefix("failed "))
        return answer


@dataclass
class HandOver:
    """Flink writes the warehouse first, and inlet takes it over before the changes come."""

    first: Engine
    second: Engine

    @contextmanager
    def run(self, pipeline: Path, database: Database, warehouse: Path) -> Iterator[CatchUp]:
        with self.first.run(pipeline, database, warehouse) as catch_up:
            catch_up()
        with self.second.run(pipeline, database, warehouse) as catch_up:
            yield catch_up


@contextmanager
def flink(jars: Path, source: str, folder: Path) -> Iterator[Flink]:
    """For one kind of source, because each connector's jar has its own changes to Debezium's classes."""
    parts = ["dist", f"pipeline-connector-{source}", "pipeline-connector-paimon"]
    classes = ":".join([*(str(find_jar(jars, part)) for part in parts), f"{TOOLS}/flink/*", str(folder)])
    lint = ["-Xlint:all,-path,-classfile", "-Werror", "-proc:none"]
    subprocess.run(["javac", *lint, "-cp", classes, "-d", folder, LAUNCHER], check=True)
    opens = [
        f"--add-opens=java.base/{name}=ALL-UNNAMED" for name in ("java.lang", "java.util", "java.nio", "java.time")
    ]
    settings = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.timezone=UTC", "-Dfile.encoding=UTF-8"]
    java = ["java", *opens, *settings, f"-Djava.io.tmpdir={folder}", "-cp", classes, LAUNCHER.stem]
    with (
        (folder / f"flink-{source}.log").open("w") as log,
        subprocess.Popen(java, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True) as jvm,
    ):
        try:
            yield Flink(jvm)
        finally:
            jvm.kill()


def find_jar(jars: Path, part: str) -> Path:
    found = list(jars.glob(f"flink-cdc-{part}-*.jar"))
    if len(found) != 1:
        raise SystemExit(f"error: {jars} must hold one flink-cdc-{part}-*.jar, and holds {len(found)}")
    return found[0]

"""Roundpen, driven in the same way as its peers. No image means the local sandbox."""

from benchmarks.peers.driver import Driver, serve
from benchmarks.workloads import analyse
from roundpen import DockerCodeExecToolProvider, LocalCodeExecToolProvider


class Roundpen(Driver):
    def open(self, image):
        return (DockerCodeExecToolProvider(image) if image else LocalCodeExecToolProvider()).open()

    async def run(self, box, command):
        return (await box.run_command(command)).stdout

    async def python(self, box, code):
        return (await box.run_python(code)).stdout

    async def send(self, box, folder, to):
        await box.upload_files(folder, dest_dir=to)

    async def pass_on(self, parent, folder, child, to):
        await child.upload_files(folder, dest_dir=to, source_env=parent)

    async def empty_cell(self):
        assert (await self.boxes[0].run_python("pass")).error is None

    async def analysis(self, image, sales, last_line):
        await analyse(image, sales, last_line)


if __name__ == "__main__":
    serve(Roundpen())

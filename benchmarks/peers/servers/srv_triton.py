"""The tritonserver of the nvidia-pytriton wheel, with the only backend it ships, the Python one.

As a script, this lays out a model repository and becomes the server, which imports its class.
"""

import engine


class TritonPythonModel:
    def initialize(self, args):
        import triton_python_backend_utils

        self.pb, self.forward = triton_python_backend_utils, engine.load()

    def execute(self, requests):
        pb = self.pb
        ys = engine.batched(self.forward, [r.inputs()[0].as_numpy() for r in requests])
        return [pb.InferenceResponse([pb.Tensor("y", y)]) for y in ys]


if __name__ == "__main__":
    import os
    import sys
    import sysconfig
    from pathlib import Path

    site = Path(sysconfig.get_path("purelib"))
    root, model, ws = site / "pytriton/tritonserver", Path("repo/m").resolve(), engine.layers()
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").write_text(  # the stub ignores PYTHONPATH
        f"import sys\nsys.path[:0] = {[str(site), str(Path(__file__).parent)]}\n"
        "from srv_triton import TritonPythonModel\n"
    )
    backend = Path("backends/python").resolve()
    backend.mkdir(parents=True)
    for f in (
        *root.glob("backends/python/*.*"),
        *root.glob(f"python_backend_stubs/{sys.version_info.major}.{sys.version_info.minor}/*"),
    ):
        (backend / f.name).symlink_to(f)
    (model / "config.pbtxt").write_text(f"""backend: "python"
max_batch_size: 1024
input [{{name: "x", data_type: TYPE_FP32, dims: [{ws[0][0].shape[0]}]}}]
output [{{name: "y", data_type: TYPE_FP32, dims: [{ws[-1][0].shape[1]}]}}]
instance_group [{{kind: KIND_CPU, count: 1}}]
{"dynamic_batching {}" if engine.BATCH else ""}
""")
    if os.environ.get("PEER_ECHO"):  # for stress.py: a model that returns its INT64 input
        echo = model.with_name("echo")
        (echo / "1").mkdir(parents=True)
        (echo / "1/model.py").write_text(
            (model / "1/model.py").read_text()
            + "import engine\nengine.load = lambda: lambda x: x\n"
        )
        (echo / "config.pbtxt").write_text("""backend: "python"
input [{name: "x", data_type: TYPE_INT64, dims: [-1]}]
output [{name: "y", data_type: TYPE_INT64, dims: [-1]}]
instance_group [{kind: KIND_CPU}]
""")
    os.environ.update(
        PYTHONHOME=sys.base_prefix,
        LD_LIBRARY_PATH=f"{sys.base_prefix}/lib:{site}/nvidia_pytriton.libs",
    )
    off = [f"--allow-{x}=false" for x in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    exe = str(root / "bin/tritonserver")
    os.execv(
        exe,
        [
            exe,
            f"--model-repository={model.parent}",
            f"--backend-directory={backend.parent}",
            "--http-address=127.0.0.1",
            f"--http-port={engine.PORT}",
            "--log-info=false",
            "--exit-timeout-secs=2",
            f"--http-thread-count={os.environ.get('PEER_THREADS', '1')}",
            "--disable-auto-complete-config",
            *off,
        ],
    )

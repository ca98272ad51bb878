"""metadata:<model>:export_<format>: refuses a model that does not fit a format, and describes one that does."""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format import records
from modelkiln_runtime.format.families import Wiring
from stages.export.format import Subject, export_of
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.request import Request


def run(request: Request) -> None:
    export, params = export_of(request.params), request.params
    wiring = records.read(Wiring, request.inputs["wiring"])
    facts = {
        **params["subject"],
        "sources": {name: request.digests[f"onnx:{name}/{MODEL_NAME}"] for name in wiring.interfaces},
        "tinygrad_commit": request.toolchain.get("tinygrad_commit"),
        "cameras": tuple(map(tuple, params["subject"]["cameras"])),
    }
    subject = Subject(wiring, **facts)
    try:
        export.check(subject)
    except KilnError as error:
        raise KilnError(f"this model cannot be exported as {params['format']}: {error}") from None
    records.write(request.outputs["subject"], subject)
    records.write(request.outputs["signature"], export.signature(subject))

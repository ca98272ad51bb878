"""metadata:<model>:export_<format>: refuses a model that does not fit a format, and describes one that does."""

from modelkiln_runtime.errors import KilnError
from stages.export.format import Subject, export_of
from stages.onnx_io.onnx_wire import MODEL_NAME
from stages.protocol.export import FitExport
from stages.protocol.messages import Context


def run(params: FitExport, context: Context) -> None:
    export = export_of(params)
    subject = Subject(
        wiring=params.wiring.read(),
        cameras=params.cameras,
        behavior_version=params.behavior_version,
        sources={name: folder.files[MODEL_NAME] for name, folder in params.sources.items()},
        device=params.device,
        warp_device=params.warp_device,
        name=params.name,
        tinygrad_commit=context.tinygrad_commit,
    )
    try:
        export.check(subject)
    except KilnError as error:
        raise KilnError(f"this model cannot be exported as {params.format}: {error}") from None
    params.subject.write(subject)
    if params.signature and (signature := export.signature(subject)):
        params.signature.write(signature)

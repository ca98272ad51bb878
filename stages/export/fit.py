"""metadata:<model>:export_<format>: refuses a model that does not fit a format, and describes one that does."""

from modelkiln_runtime.errors import KilnError
from modelkiln_runtime.format.signature import Signature
from stages.export import conventions
from stages.export.format import Export, Own, Subject, export_of
from stages.onnx_io.onnx_wire import MODEL_NAME, properties
from stages.process.channel import channel
from stages.protocol.export import FitExport
from stages.protocol.messages import Context

_MOST_SMALL_BYTES = 256 << 20  # openpilot's small models take about 100 MB at most, and its big one 1.8 GB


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
        properties={name: properties(folder.path / MODEL_NAME) for name, folder in params.sources.items()},
        is_big=is_big(params),
    )
    try:
        export.check(subject)
        for warning in export.review(subject, params.listing_problems, context.tinygrad_is_edited):
            channel.note(warning)
        for name, own in export.own_units(params.components, params.cameras).items():
            params.signatures[name].write(_signature(export, subject, own))
    except KilnError as error:
        raise KilnError(f"this model cannot be exported as {params.format}: {error}") from None
    params.subject.write(subject)


def is_big(params: FitExport) -> bool:
    """A file may have been renamed, and a pin may not say which model it is, so the size counts too."""
    size = sum((folder.path / name).stat().st_size for folder in params.sources.values() for name in folder.files)
    return params.is_named_big or size > _MOST_SMALL_BYTES


def _signature(export: Export, subject: Subject, own: Own) -> Signature:
    signature = (
        export.warp_signature(subject, own.camera) if own.camera and own.like == "warp" else export.signature(subject)
    )
    if signature is None:
        raise KilnError(f"the format compiles a {own.like}, but gives no signature for it")
    return (
        conventions.with_warp(signature, subject.wiring, own.camera) if own.camera and own.like == "step" else signature
    )

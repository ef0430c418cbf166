"""What `diagnose` and `bisect` are asked about, and putting that to one release."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import is_zipfile

from ovdebug.cases.folder import is_case
from ovdebug.errors import OvdebugError, caveats
from ovdebug.experiments.channel import WorkerDied
from ovdebug.experiments.lab import Lab
from ovdebug.files import StrPath, check_new_folder
from ovdebug.models.exports import Export
from ovdebug.models.pipelines import TEXT
from ovdebug.releases.release import Release
from ovdebug.runners.media import listed
from ovdebug.traces.layout import is_trace
from ovdebug.traces.trace import Trace

if TYPE_CHECKING:
    from ovdebug.diagnosis.job import Job


@dataclass
class Asking:
    """The arguments are those of `diagnose`."""

    model: Export | StrPath
    prompt: Any = None
    reference: Trace | Export | StrPath | None = None
    device: str | None = None
    max_new_tokens: int | None = None
    chat_template: bool = True
    generation: Mapping[str, Any] | None = None
    system: str | None = None
    messages: Any = None
    batch: bool = False
    images: Any = ()
    audio: Any = None
    documents: Any = ()
    inputs: Mapping[str, Any] | None = None
    call: int | None = None
    moved_model: StrPath | None = None
    sweep: Sequence[int] = ()
    reproducer: StrPath | None = None
    private: bool = False
    portable: bool = False
    emulate: str | None = None
    weights: str | None = None
    partial: bool = False
    properties: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, **keywords: Any) -> "Asking":
        """Keywords that are no field are the pipeline's properties."""
        own = {one.name: keywords.pop(one.name) for one in fields(cls) if one.name in keywords}
        return cls(**own, properties=keywords)

    def __post_init__(self) -> None:
        if isinstance(self.prompt, Iterable) and not isinstance(self.prompt, str):
            self.prompt = list(self.prompt)
        model, given = self.model, (self.system is not None, self.messages is not None, not self.chat_template)
        self.images, self.documents = (listed(one) for one in (self.images, self.documents))
        asks = any((self.prompt, self.batch, self.sweep, self.generation, self._has_media, *given))
        if (self.max_new_tokens is not None and self.max_new_tokens < 1) or any(length < 1 for length in self.sweep):
            raise OvdebugError("max_new_tokens and the lengths of a sweep must be 1 or more.")
        if self.reproducer is not None:
            check_new_folder(Path(self.reproducer), "the reproducer")
        if self.is_received:
            running = (self.inputs, self.device, self.properties, self.emulate, self.reproducer, self.call is not None)
            if asks or any(running):
                raise OvdebugError(f"{model} is a run that is over. Give only --model, --reference and --weights.")
        elif self.is_case and (asks or self.inputs or self.weights):
            raise OvdebugError(
                f"{model} is a case, which brings its own calls. Leave the prompts and their options out."
            )
        elif not self.is_case and (self.call is not None or self.moved_model):
            raise OvdebugError(
                f"--call and --model apply to a case, and {model} is none. Make one with `ovdebug capture`."
            )
        elif self.inputs and asks:
            raise OvdebugError("--input runs an IR alone. Leave the prompts and their options out.")

    @property
    def _has_media(self) -> bool:
        return bool(self.images or self.documents) or self.audio is not None

    @property
    def is_case(self) -> bool:
        return not isinstance(self.model, Export) and is_case(Path(self.model))

    @property
    def is_received(self) -> bool:
        """Whether the subject is another machine's bundle or trace. A bundle may have been given any name."""
        if isinstance(self.model, Export) or self.is_case:
            return False
        path = Path(self.model)
        if path.is_file():
            return path.suffix.lower() not in (".xml", ".gguf") and (path.suffix == ".zip" or is_zipfile(path))
        return is_trace(path) and not any(path.glob("*.xml"))

    def put_to(self, lab: Lab, release: Release | None, for_a_bundle: bool = False) -> "Job":
        """Run the diagnosis. This process loads OpenVINO only now, while a worker that was started does the same."""
        from ovdebug.diagnosis.job import Job
        from ovdebug.diagnosis.outputs.bug_report import Reporter

        lab.warnings = []
        reporter = None if self.reproducer is None else Reporter(lab, Path(self.reproducer), self.private)
        with caveats() as warned:
            job = Job(lab, self.model, self.reference, self.max_new_tokens, self.portable, reporter, release)
            job.for_a_bundle = for_a_bundle
            try:
                self._run(job)
            except WorkerDied as death:
                job.note_crash(death)
        lab.warnings[:0] = warned
        return job

    def _run(self, job: "Job") -> None:
        from ovdebug.diagnosis.stages.subjects import of_given
        from ovdebug.kinds.staged.data import Given

        if self.is_case:
            job.of_case(self.device, self.properties, self.emulate, self.moved_model, self.call)
            return
        building = self.device, self.properties, self.emulate, self.weights
        if self.inputs:
            job.of_inputs(job.setup(*building, None), self.inputs)
            return
        prompts = job.prompts(self.prompt, self.system, self.messages)
        media = self.images, self.audio, self.documents
        given = Given(prompts, *media, dict(self.generation or {}), self.max_new_tokens, self.chat_template)
        if (setup := job.setup(*building, given)).kind != TEXT:
            if self.batch or self.sweep or self.portable:
                raise OvdebugError(f"--batch, --sweep and --portable are for text. {self.model} is for {setup.kind}.")
            job.of_stages(of_given(setup, given))
        elif self._has_media:
            raise OvdebugError(f"{self.model} is a model for text alone. Leave --image, --audio and --document out.")
        else:
            job.of_prompts(setup, prompts, self.batch, job.settings(self.generation, self.chat_template), self.sweep)

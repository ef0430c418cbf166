"""`TextEmbeddingPipeline` and `TextRerankPipeline`, against transformers and the sentence-transformers files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ovdebug.checks.precision import AGREEMENT, unit
from ovdebug.errors import OvdebugError
from ovdebug.experiments.data import Call, Native, Setup, Workload
from ovdebug.experiments.describing import Describer, defaults
from ovdebug.kinds.kind import FlagInputs, PipelineStep
from ovdebug.kinds.staged.data import CallState, Expected, Flow, Outcome, Suspect
from ovdebug.kinds.staged.kind import Parts, StagedKind, by_position
from ovdebug.models.exports import Export, read_json
from ovdebug.models.hub import original_file
from ovdebug.models.pipelines import EMBEDDING, RERANK
from ovdebug.releases import genai
from ovdebug.runners.pipelines.ends import Pass
from ovdebug.runners.pytorch.language import loading, trust
from ovdebug.runners.pytorch.parts import OriginalPart, array, tensors
from ovdebug.text import listing

_MODEL, _MODULES = "model", "modules.json"
# How sentence-transformers and GenAI name the ways of pooling that both have.
_POOLINGS = {"cls": "CLS", "cls_token": "CLS", "mean": "MEAN", "mean_tokens": "MEAN", "lasttoken": "LAST_TOKEN"}
# Beyond this, a score is within 2% of 0 or 1. Smaller logits are sums of terms as large, and have their errors.
_TYPICAL_LOGIT = 4.0
# Two embeddings whose lengths differ by less than this share are not said to differ in length.
_SAME_LENGTH = 0.01
# A score nearer than this to 0 or 1 has no logit to speak of in f32.
_LEAST_SCORE = 1e-7


class _Texts(StagedKind):
    """A request has `texts`. Alone, each is a call of its own, which needs no padding."""

    takes = ("prompts", "documents")
    batching = ("batch_size", "pad_to_max_length", "padding_side", "top_n")

    @property
    def _defaults(self) -> dict[str, Any]:
        return defaults(f"{self.pipeline}.Config")

    def prepared(self, setup: Setup, calls: Sequence[Call]) -> Setup:
        config = setup.properties.get("config")
        fields = config.fields if isinstance(config, Native) else {}
        setup = setup.changed(config=None, **{k: v for k, v in fields.items() if v != self._defaults.get(k)})
        if unknown := [key for key in setup.properties if key.islower() and key not in self._defaults]:
            raise OvdebugError(f"{self.pipeline} has no {unknown[0]}. It has {listing(list(self._defaults), 10)}.")
        if isinstance(pooling := setup.properties.get("pooling_type"), Native):
            pooling = pooling.fields["name"]
        if pooling is not None and str(pooling).upper() not in _POOLINGS.values():
            raise OvdebugError(f"GenAI has no pooling_type {pooling!r}. Choose CLS, MEAN or LAST_TOKEN.")
        return setup.changed(pooling_type=pooling and str(pooling).upper())

    def paddings(self, setup: Setup) -> list[dict[str, Any]]:
        sides = [{"padding_side": side} for side in ("right", "left") if side != setup.properties.get("padding_side")]
        return sides + [{key: None} for key in ("pad_to_max_length", "batch_size") if key in setup.properties]

    def for_genai(self, properties: dict[str, Any]) -> dict[str, Any]:
        config = getattr(genai, self.pipeline).Config()
        for key, value in properties.items():
            if key in self._defaults:
                pooling = genai.TextEmbeddingPipeline.PoolingType.__members__
                setattr(config, key, pooling[value] if key == "pooling_type" else value)
        return {key: value for key, value in properties.items() if key not in self._defaults} | {"config": config}

    def alone(self, request: Call) -> list[Call]:
        return [request.changed(texts=[text]) for text in request.arguments["texts"]]

    def gathered(self, flows: Sequence[Flow]) -> Flow:
        return Flow.joined(flows, np.concatenate)

    def stage_of(self, model: str, name: str, number: int) -> str | None:
        return "tokens"

    def prompt(self, request: Call) -> str:
        return request.arguments.get("query") or request.arguments["texts"][0]

    def _checked(self, call: Call) -> Call:
        texts = call.arguments.get("texts")
        if not (isinstance(texts, list) and texts and all(isinstance(text, str) for text in texts)):
            raise ValueError("it has no texts")
        return call

    def _run(self, model: Any, encoded: Sequence[Mapping[str, Any]], output: str) -> tuple[list[Pass], Parts]:
        def replay(passes: Sequence[Pass]) -> Iterator[Any]:
            return (model(**tensors(one.inputs)) for one in passes)

        passes = [Pass(_MODEL, {name: np.array([row], np.int64) for name, row in one.items()}) for one in encoded]
        passes = [replace(x, outputs={output: array(y[output])}) for x, y in zip(passes, replay(passes), strict=True)]
        return passes, {_MODEL: OriginalPart(model, replay)}

    def _property_suspects(self, setup: Setup, wanted: Mapping[str, tuple[Any, str]]) -> list[Suspect]:
        ours = self._defaults | {"pooling_type": "CLS"} | setup.properties
        return [Suspect(k, ours[k], value, file, "property") for k, (value, file) in wanted.items() if ours[k] != value]


class Embedding(_Texts):
    pipeline = EMBEDDING
    usage = "Give a query with -p, or texts with --document."
    steps: ClassVar = (
        PipelineStep("tokens", "the ids of a text"),
        PipelineStep("model", models=(_MODEL,)),
        PipelineStep("pooling", "the embeddings"),
    )

    def _ask(self, given: FlagInputs) -> list[Call]:
        calls = [Call("embed_query", {"texts": [prompt]}) for prompt in given.prompts]
        if given.documents:
            calls.append(Call("embed_documents", {"texts": [*given.documents]}))
        return calls

    def named(self, call: Call) -> Call:
        method = call.method.removeprefix("start_").removesuffix("_async")
        call = by_position(replace(call, method=method), "text" if method == "embed_query" else "texts", "prompt")
        text = call.arguments.get("text")
        return self._checked(call if text is None else call.changed(text=None, texts=[text]))

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        texts, prompt = arguments["texts"], [arguments["prompt"]] if method == "embed" else []
        result = getattr(pipeline, method)(texts[0] if method == "embed_query" else texts, *prompt)
        return self.captured(Call(method), result)

    def captured(self, call: Call, result: Any) -> Outcome:
        return Outcome(np.atleast_2d(np.array(result, np.float32)))

    def files_of(self, folder: Path) -> dict[str, dict[str, Any]]:
        return {_MODULES: _sentence_settings(str(folder)).wanted}

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        """An instruction that the user has given, or has put before the texts, is the user's choice."""
        wanted = {key: value for key, value in files.get(_MODULES, {}).items() if not key.endswith("_instruction")}
        key = _instruction_key(request)
        if key not in setup.properties and (known := files.get(_MODULES, {}).get(key)):
            wanted |= {} if all(text.startswith(known[0]) for text in request.arguments["texts"]) else {key: known}
        return self._property_suspects(setup, wanted)

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            model = transformers.AutoModel.from_pretrained(name, attn_implementation="eager", **options).eval()
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **trust())
        settings, lacking, unchecked, missed = _sentence_settings(name)
        settings.setdefault("max_length", (_longest(model, tokenizer), "tokenizer_config.json"))
        changes = {one.setting: one.theirs for one in self.suspects(export, setup, request, {_MODULES: settings})}
        used = self._defaults | {"pooling_type": "CLS"} | setup.properties | changes
        start = request.arguments.get("prompt") or used.get(_instruction_key(request)) or ""
        encoded = [
            tokenizer(start + x, truncation=True, max_length=used["max_length"]) for x in request.arguments["texts"]
        ]
        passes, parts = self._run(model, encoded, "last_hidden_state")
        states = [one.outputs["last_hidden_state"][0] for one in passes]
        values = np.array([{"CLS": x[0], "MEAN": x.mean(0), "LAST_TOKEN": x[-1]}[used["pooling_type"]] for x in states])
        values /= np.linalg.norm(values, axis=1, keepdims=True) if used["normalize"] else 1
        flow = Flow(passes, Outcome(values))
        return Expected(flow, {_MODULES: settings}, lacking=lacking, unchecked=unchecked, missed=missed), parts

    def _against(self, ours: np.ndarray, theirs: np.ndarray, distance: float) -> str:
        sizes = [np.linalg.norm(side, axis=1).clip(1e-30) for side in (ours, theirs)]
        cosine, ratio = (np.vecdot(ours, theirs) / sizes[0] / sizes[1]).min(), (sizes[0] / sizes[1])[0]
        length = f", at {ratio:.3g} times the length" if abs(ratio - 1) > _SAME_LENGTH else ""
        return f"off by {distance:.2g} (relative L2), with a cosine of {cosine:.4g}{length}"


class Rerank(_Texts):
    """A result has each document's score, and -1 for one that `top_n` leaves out."""

    pipeline = RERANK
    usage = "Give a query with -p, and what to rank with --document."
    steps: ClassVar = (
        PipelineStep("tokens", "the ids of a pair"),
        PipelineStep("model", models=(_MODEL,)),
        PipelineStep("scores", "the scores"),
    )

    def _ask(self, given: FlagInputs) -> list[Call]:
        queries = given.prompts if given.documents else ()
        return [Call("rerank", {"query": query, "texts": [*given.documents]}) for query in queries]

    def named(self, call: Call) -> Call:
        return self._checked(by_position(replace(call, method="rerank"), "query", "texts"))

    def invoke(self, pipeline: Any, method: str, arguments: dict[str, Any], state: CallState) -> Outcome:
        return self.captured(
            Call(method, arguments), Describer()(pipeline.rerank(arguments["query"], arguments["texts"]))
        )

    def captured(self, call: Call, result: Any) -> Outcome:
        scores = dict(result)
        return Outcome(np.array([scores.get(place, -1) for place in range(len(call.arguments["texts"]))], np.float32))

    def is_empty(self, outcome: Outcome) -> bool:
        return outcome.values is None or bool((outcome.values < 0).all())

    def has_original(self, export: Export, workload: Workload) -> bool:
        return any(str(name).endswith("ForSequenceClassification") for name in export.config.get("architectures") or ())

    def suspects(self, export: Export, setup: Setup, request: Call, files: Mapping[str, Any]) -> list[Suspect]:
        return self._property_suspects(setup, files.get(_MODULES, {}))

    def original(self, name: str, export: Export, setup: Setup, request: Call) -> tuple[Expected, Parts]:
        with loading(name) as options:
            import transformers

            kind = transformers.AutoModelForSequenceClassification
            model = kind.from_pretrained(name, attn_implementation="eager", **options).eval()
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **trust())
        limit, query = _longest(model, tokenizer), request.arguments["query"]
        encoded = [tokenizer(query, text, truncation=True, max_length=limit) for text in request.arguments["texts"]]
        passes, parts = self._run(model, encoded, "logits")
        logits = np.concatenate([one.outputs["logits"] for one in passes])
        # A single logit is taken against 0, which makes the softmax a sigmoid.
        shares = np.exp(np.pad(logits, ((0, 0), (int(logits.shape[1] == 1), 0))).astype(np.float64))
        outcome = Outcome((shares[:, 1] / shares.sum(axis=1)).astype(np.float32))
        return Expected(Flow(passes, outcome), {_MODULES: {"max_length": (limit, "tokenizer_config.json")}}), parts

    def _distance(self, ours: np.ndarray, theirs: np.ndarray) -> float:
        """Scores are compared as logits. One that was left out must be no better than the worst that was returned."""
        ours = np.where(ours < 0, np.minimum(theirs, ours[ours >= 0].min(initial=1)), ours)
        # Near 1, a score in 16 bits has few digits left of its logit.
        slack = np.minimum(np.abs(ours - theirs), unit("bf16") * theirs) * (theirs > 0.5)
        a, e = _logits(ours + np.sign(theirs - ours) * slack), _logits(theirs)
        return float((np.abs(a - e) / np.maximum(np.abs(e), _TYPICAL_LOGIT)).max())

    def _against(self, ours: np.ndarray, theirs: np.ndarray, distance: float) -> str:
        scores = (listing(["none" if score < 0 else f"{score:.3g}" for score in side], 5) for side in (ours, theirs))
        return ("the scores {}, against {}" if distance > AGREEMENT else "the same scores, {}").format(*scores)


def _instruction_key(request: Call) -> str:
    return {"embed_query": "query_instruction", "embed_documents": "embed_instruction"}.get(request.method, "")


def _longest(model: Any, tokenizer: Any) -> int:
    return min(tokenizer.model_max_length, getattr(model.config, "max_position_embeddings", 1 << 20))


class _Settings(NamedTuple):
    """The properties that a model's files call for, each with its file; the steps that GenAI lacks; what is unknown."""

    wanted: dict[str, Any]
    lacking: list[str]
    unchecked: list[str]
    missed: list[str]


def _sentence_settings(original: str) -> _Settings:
    unchecked, missed = list[str](), list[str]()

    def find(name: str, about: str) -> Path | None:
        # Offline, and behind some mirrors, a file that is not in the cache cannot be told from one that is nowhere.
        if (path := original_file(original, name)) is None:
            # modules.json names those that are in a folder, so they are known to exist.
            (missed if "/" in name else unchecked).append(
                f"No {name} of {original} was found, so your {about} not checked."
            )
        return path

    def read(name: str, about: str) -> dict[str, Any]:
        return read_json(path) if (path := find(name, about)) else {}

    if (path := find(_MODULES, "pooling and normalisation were")) is None:
        return _Settings({}, [], unchecked, missed)
    modules = {str(one.get("type")).rpartition(".")[2]: one.get("path") for one in read_json(path, list)}
    lacking = [
        f"{_MODULES} has a {name} module" for name in modules if name not in ("Transformer", "Pooling", "Normalize")
    ]
    settings: dict[str, Any] = {"normalize": ("Normalize" in modules, _MODULES)}
    if pooling := read(file := f"{modules.get('Pooling')}/config.json", "pooling was") if "Pooling" in modules else {}:
        flags = [
            key.removeprefix("pooling_mode_") for key, value in pooling.items() if value is True and "_mode_" in key
        ]
        if (mode := " and ".join(flags) or str(pooling.get("pooling_mode"))) in _POOLINGS:
            settings["pooling_type"] = _POOLINGS[mode], file
        else:
            lacking.append(f"{file} pools by {mode}")
    if limit := read(file := "sentence_bert_config.json", "max_length was").get("max_seq_length"):
        settings["max_length"] = limit, file
    prompts = read(file := "config_sentence_transformers.json", "instructions were").get("prompts") or {}
    starts = {"query": prompts.get("query"), "embed": prompts.get("document") or prompts.get("passage")}
    settings |= {f"{use}_instruction": (text, file) for use, text in starts.items() if text}
    return _Settings(settings, lacking, unchecked, missed)


def _logits(scores: np.ndarray) -> np.ndarray:
    return np.log(scores.clip(_LEAST_SCORE, 1 - _LEAST_SCORE) / (1 - scores).clip(_LEAST_SCORE))

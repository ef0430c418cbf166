"""What each cause, origin and verdict means, for `explain` and the manual."""

from dataclasses import dataclass

from ovdebug.checks.causes import Cause, Origin


@dataclass(frozen=True, slots=True)
class Explanation:
    meaning: str
    examples: str
    confirmed_by: str
    what_to_do: str


CAUSES: dict[Cause, Explanation] = {
    "input": Explanation(
        "The model is fed other token ids, pixels or samples than it should be.",
        "The chat template is wrong or applied twice, the start token is missing or doubled, a message is lost, "
        "padding is not masked, a picture is BGR, or a sound is not at 16 kHz.",
        "The model gets the reference's ids, or GenAI its template, and the error goes. With its own again, the error "
        "stays. For a picture, swapping red and blue cures it, and swapping red and green does not.",
        "`ovdebug tokens MODEL TEXT` shows the ids. The finding says which template GenAI reads: one inside "
        "openvino_tokenizer.xml wins over chat_template.jinja. If `openvino_tokenizers check ORIGINAL` fails too, the "
        "fault is the converter's, and exporting again will not help.",
    ),
    "generation-config": Explanation(
        "A generation setting is wrong, or GenAI ignores it.",
        "Other stop tokens, penalties or length limits than the reference's; a keyword that GenAI does not read, such "
        "as max_tokens=; an adapter that was made for another model.",
        "Changing the setting cures the reply, and allowing one more token does not. An ignored keyword needs no "
        "experiment, so it is never marked as confirmed.",
        "Change the setting in your call. If it comes from generation_config.json, --fix DIR writes a corrected copy.",
    ),
    "detokenizer": Explanation(
        "The right tokens are turned into wrong text.",
        "Missing spaces, garbled characters, or special tokens in the reply.",
        "The ids agree with the reference's. The reference's own ids are decoded wrongly too.",
        "Convert it again: `convert_tokenizer ORIGINAL --with-detokenizer -o FOLDER`.",
    ),
    "capacity": Explanation(
        "The prompt or the reply does not fit a limit.",
        "The model's context, an NPU's MAX_PROMPT_LEN or MIN_RESPONSE_LEN, or the scheduler's cache.",
        "For the scheduler, your calls work with more room. The other limits are only read, and not tested.",
        "Raise the limit that is named, or shorten the prompt.",
    ),
    "state": Explanation(
        "What the model keeps between steps or calls is wrong.",
        "A KV cache that is not reset, a reply that depends on an earlier call, paged attention that differs from "
        "SDPA, or a fault of the NPU's LLM mode.",
        "Recomputing the step, building the model anew or changing the backend removes the error. Running it again "
        "unchanged does not.",
        "In your own loop, the line that is named is where the wrong state is used. Otherwise use the workaround.",
    ),
    "runtime-setting": Explanation(
        "A setting of OpenVINO costs too much accuracy.",
        "KV_CACHE_PRECISION, DYNAMIC_QUANTIZATION_GROUP_SIZE, INFERENCE_PRECISION_HINT, or a stale CACHE_DIR. A "
        "default that adds less than 0.02 to the mean KL is only a note.",
        "Changing the setting removes the error, and a second run does not. Where GenAI then changes its backend too, "
        "that change alone is the control.",
        "Pass the value that is named. It costs some speed or memory.",
    ),
    "overflow": Explanation(
        "A value becomes NaN or Inf, or will in f16.",
        "f16 ends at 65,504, so a model that is right on a CPU can print `!!!!` on a GPU or an NPU.",
        "With f32, or the reference's values in that layer, the logits are finite. With the reference's values only "
        "before it, they are not. A predicted overflow shows under emulated f16, and not under bf16.",
        "On a GPU, --fix DIR writes a copy that keeps those ops in f32. Or set INFERENCE_PRECISION_HINT to f32, or "
        "ACTIVATIONS_SCALE_FACTOR. `--emulate f16` shows it on a CPU, unless it stays inside one kernel.",
    ),
    "layer": Explanation(
        "A layer computes wrong values from right inputs.",
        "A damaged weight, a module that was exported wrongly, or a kernel that a plugin gets wrong.",
        "Correcting that layer alone removes the error, and correcting all healthy layers does not. For a plugin's "
        "kernel, one edit of the model cures it, and the same edit of other ops does not. If two layers are "
        "wrong, correcting one is not enough, so neither is confirmed.",
        "If the model's files are at fault, export again. If the plugin is, try --fix DIR. "
        "--reproducer DIR writes a bug report.",
    ),
    "weight-compression": Explanation(
        "Rounded weights, such as int4, explain the whole difference.",
        "No layer is broken. Up to a mean KL of --max-kl this is expected, and the verdict is healthy.",
        "The original model agrees once it has the same rounded weights. Or undoing the rounding removes the "
        "difference, and correcting everything else does not.",
        "If the quality is too low, export with int8 weights, or let `ovdebug recipe` choose weights for more bits.",
    ),
    "near-tie": Explanation(
        "Two tokens or experts score almost the same, and rounding picks one.",
        "From there on the texts differ, and both are right. This is expected, and the verdict is healthy.",
        "In f32 the model makes the reference's choice, or the lead is within what healthy runs differ by.",
        "Nothing. In your own tests, feed both sides the same tokens, and compare logits.",
    ),
    "pipeline": Explanation(
        "A feature of GenAI makes the result wrong, or a setting does not do what it should.",
        "The prefix cache, a chat, a batch, a draft model, an adapter, stop strings or the sampler.",
        "Your own calls are right without that feature, and stay wrong without another one. A reply that plainly "
        "breaks its settings, such as a stop string, needs no experiment, so it is not marked as confirmed.",
        "Use the workaround, and report it. `ovdebug bisect` finds a release without the fault.",
    ),
    "preprocessing": Explanation(
        "GenAI prepares a model's input otherwise than the reference does.",
        "A picture's size or colours, a spectrogram, a text's truncation, or a diffusion scheduler.",
        "The stage is right with the reference's value of the setting, and not with its other settings.",
        "Pass that value. If it comes from a file of the export, --fix DIR writes a corrected copy.",
    ),
    "postprocessing": Explanation(
        "GenAI turns a model's output into another result than the reference does.",
        "An embedding's pooling or normalisation, a reranker's scores, or a transcript's times.",
        "The stage is right with the reference's value of the setting, and not with its other settings.",
        "Pass that value. If it comes from a file of the export, --fix DIR writes a corrected copy.",
    ),
    "compile": Explanation(
        "The model does not compile for the NPU.",
        "A setting, an op that the compiler lacks, or shapes that are not fixed.",
        "It compiles without the setting, or up to the op that is named.",
        "Use the workaround, or run that model on the CPU or the GPU.",
    ),
    "crash": Explanation(
        "The process dies or hangs in native code.",
        "A combination of features, a tokenizer from a newer release, a damaged file, or too little memory.",
        "Your calls survive without the feature that is named, and crash again with it.",
        "Use the workaround, if there is one. Check the files and the free memory, and report it.",
    ),
    "unknown": Explanation(
        "The results differ, and no experiment says why.",
        "The reference lacks layers, the fault needs another machine, or ovdebug does not know this kind of fault.",
        "It never is.",
        "Pass --reference with the original model, add --thorough, or diagnose on the machine that fails.",
    ),
}
ORIGINS: dict[Origin, str] = {
    "application": "your program",
    "export": "the exported model's files",
    "compression": "the weight compression of this export",
    "plugin": "OpenVINO's plugin for the device",
    "genai": "OpenVINO GenAI",
}
VERDICTS = {
    "healthy": "Every call was compared to its last token or value, and any finding is expected. Exit status 0.",
    "incomplete": "No fault was found, but something that could change the result was not compared. Exit status 1, "
    "or 0 with --partial.",
    "faulty": "There is a finding that a healthy model would not have. Exit status 1.",
}

"""Why a step was or was not checked, in words."""

from collections.abc import Iterable

from ovdebug.checks.coverage import Compared, Coverage, Missed, NoOracle, Reason
from ovdebug.text import listing

# A value that is a list or a tuple is written as a listing.
_WHY: dict[Reason, str] = {
    Compared.WHOLE: "Compared with {against}.",
    Compared.UNUSED: "This call does not use it.",
    Compared.USER_LIMIT: "Only the first {limit} tokens were compared with the reference, as -n asks. "
    "All were compared with the baseline.",
    Compared.SOME_LAYERS: "The reference has only some of the layers, {share:.0%}, so a fault may be named loosely.",
    Compared.BLOCKS_ONLY: "{where} the prompt's tokens {first} to {last:,}, only whole blocks were compared, not "
    "modules, in {blocks}.",
    Compared.VALUE_SET_ASIDE: "{name} holds something else than in the reference, and was set aside.",
    Compared.UNNAMED_HEAD: "The last {storage} weight has no module, so it was checked only against its type.",
    Compared.NO_DECODING: "Cached decoding was not compared with a recompute: the reply is too short.",
    Compared.ROUTER_TIE: "The reply differs from the baseline's, but not at full precision, as after a tie in a "
    "router.",
    Compared.ROUTER_TIE_IN_CACHE: "Cached decoding differs from a recompute on the device, as after a tie in a router.",
    Compared.LONGER_TRACE: "The reference's steps from {step} on were not compared.",
    Compared.TRACE_OF_OTHER_TOKENS: "From token {step} on, the trace has other tokens than your reply. The rest of the "
    "reply was compared with the same model on the CPU in f32.",
    Compared.NO_PARTNER: "It has no partner in the reference, so it was compared with itself in f32.",
    Compared.PARTLY_REPLAYED: "Not replayed: {names}.",
    Compared.OTHER_RELEASE: "The script ran under {theirs}, and its replay under {ours}. Try --release {theirs}.",
    Compared.SCRIPT_TIE: "The script got another reply than its replay. They differ by a near tie at token {step}, "
    "and both are right.",
    Compared.SCRIPT_DRAW: "The script drew other tokens than its replay, from token {step} on. Its settings allow each "
    "of them.",
    Compared.DRAWN_WITHOUT_GRAMMAR: "A grammar changes each token's chance. So the sampler was tested on more replies "
    "with the same settings, drawn without the grammar.",
    Compared.BEAMS_BY_GENAI: "The beams were compared with the baseline's with the same settings. GenAI gives no "
    "tokens for them, so their scores were not checked.",
    Compared.BY_ITS_RESULT: "GenAI {release} cannot be looked into. Its own code was judged by its result, against the "
    "installed release's.",
    Compared.AS_TEXT: "A reply's text shows only a fault that changes a token by more than rounding can. To check the "
    "device, run `ovdebug diagnose` on that machine. To check the export, pass --reference with the original model.",
    Compared.ONLY_IN_F32: "The code predictor gives its choices and no logits, so it was checked only on the CPU in "
    "f32, without sampling. With rounded weights, its layers were compared where it makes the same choice, "
    "and its tables were not.",
    Compared.BY_ITS_OUTPUTS: "The outputs were compared with the CPU's in f32. Layers were compared for call {worst}, "
    "which was the furthest off.",
    Compared.NOTHING_EVICTED: "{features} may drop tokens by design. That changed no reply.",
    Compared.QUOTED: "{text}",
    NoOracle.SELF_REFERENCE: "The model was compared with itself, which checks the device and the settings, but not "
    "whether it was exported correctly. Pass --reference with the original model to check that.",
    NoOracle.NO_WEIGHTS: "A trace has no weights. The quantised ones were compared with their own scales, and with "
    "what they did to this input. Pass --reference with the original model to compare each value.",
    NoOracle.OWN_PARSER: "What the parser {name} made of the reply was not checked: it is not one of GenAI's own.",
    NoOracle.SPLIT_BY_GENAI: "How the text is split into tokens was not checked: no file beside the model says how. "
    "Pass --reference with the original model.",
    NoOracle.ASSUMED_RGB: "The pictures were taken to be RGB. They fit no file that the script was seen to read, so "
    "BGR would go unnoticed.",
    NoOracle.ASSUMED_RATE: "The sound's sample rate was taken to be 16,000 Hz. It fits no file that the script was "
    "seen to read, so another rate would go unnoticed.",
    NoOracle.GIVEN_IDS: "The reference was given the model's ids, since {why}.",
    NoOracle.NO_TEXT: "The detokenizer was not checked: the reference has no text for its tokens.",
    NoOracle.WITHOUT_ARGUMENTS: "The stages were checked without {names}, which the reference lacks.",
    NoOracle.OTHER_SETUP: "The script chose its tokens under another setup, so that choice was not checked.",
    NoOracle.OWN_CHOICE: "The logits were checked, but not how tokens were chosen from them, which {what} did.",
    NoOracle.RANDOM_DROPOUT: "This model's dropout is random, so the script's own sound was compared only with the "
    "length and the spectrum of its replay. The replay and the reference ran with the same fixed dropout.",
    NoOracle.SAMPLED_SPEECH: "The speech is sampled, so the sound was only searched for silence and NaN. The models "
    "that speak were checked on the inputs that GenAI gives them, but not how it makes those or draws its codes.",
    NoOracle.UNKNOWN_END: "The reply ends where the model would go on. A limit or a stop string may have ended it, "
    "which was not checked. Give a limit as --generation max_new_tokens=N.",
    NoOracle.STOPPED: "The script was stopped in this call, so only its replay was checked.",
    NoOracle.TEXT_TENSORS: "The model takes or gives text, as a tokenizer does, and was not checked.",
    NoOracle.HIDDEN_STATE: "On an NPU and under emulation the model's state is not read back, so only its outputs were "
    "compared.",
    NoOracle.QUOTED: "{text}",
    NoOracle.OTHER_MACHINE: "That machine's {what} could not be checked here.",
    Missed.INTERRUPTED: "Ctrl-C ended the diagnosis before this was checked.",
    Missed.NOT_REACHED: "No check reached this step.",
    Missed.AFTER_FAULT: "The diagnosis stopped at this fault. Fix it and diagnose again, since more may follow.",
    Missed.NOT_REPLAYED: "{what} was not replayed: {why}.",
    Missed.PARTLY_REPLAYED: "Not replayed: {names}. With other settings than the script's, its effect is not known.",
    Missed.LOST_CALLS: "The case is incomplete, and may lack calls: {why}",
    Missed.UNRECORDED: "Only the first {after} inferences of a model are in the case, to bound its size.",
    Missed.NOT_EXAMINED: "It was not compared with the reference, as those that are furthest off were. Choose it with "
    "--call.",
    Missed.VANISHED: "The script's process ended in this call, with no sign of a crash. It may have been killed, as "
    "for lack of memory. The replay ran to its end.",
    Missed.KEPT_OUTPUTS: "The script keeps outputs from {line} that later inferences write over. Whether it reads "
    "them is not known. Keep a .copy() of each.",
    Missed.UNLIKELY_TOKENS: "From token {step} on, the loop feeds tokens that its logits make very unlikely. Unless it "
    "forces them, look at how it chooses.",
    Missed.FAILED: "The model was not compared with the reference. {error}",
    Missed.NO_HARDWARE: "{what} compiles for the NPU {platform}. This machine has no NPU, so nothing was run. To try "
    "the plugin on the CPU, pass NPUW_DEVICES=CPU in the place of NPU_PLATFORM.",
    Missed.EMPTY: "The call returned nothing, so there was no result to check.",
    Missed.UNJUDGED: "The reply was not compared with the baseline's: {why}.",
    Missed.SAMPLER: "How tokens were chosen with {settings} was not checked, since the reply cannot be followed "
    "token by token. The call was also run without that.",
    Missed.ADAPTER: "The adapter was not checked, and the model was compared without it. {why}",
    Missed.GRAMMAR: "The reply was not checked against its grammar, which ovdebug cannot follow: {why}.",
    Missed.MERGED: "{name} has the adapter merged in. {why}. Pass the adapter's base model as --reference.",
    Missed.GGUF: "Not all that GenAI made of the GGUF file could be paired with the file's own weights.",
    Missed.ROUTER_TIE_ON_NPU: "The logits differ once two experts in {module} are in a near tie. An NPU's "
    "router cannot be steered, so what follows was not judged.",
    Missed.ROUNDING_UNPROVEN: "No experiment showed that rounding is all of the difference, so a fault may hide in it.",
    Missed.QUANTISED_ACTIVATIONS: "The model quantises its activations (FakeQuantize), and what that costs cannot be "
    "predicted. So rounding cannot be told from a fault: {gap}.",
    Missed.SCRIPT_DIFFERS: "The script got another result than its replay, so its own was not checked: {difference}.",
    Missed.TOKENS_DROPPED: "{features} drops tokens by design, and changes the reply from token {step}. The call was "
    "checked without it.",
    Missed.NOT_IN_F32: "The result is only within what 16 bits allow, and could not be tried in f32. {error}",
    Missed.EXPLAINED_BY_MODEL: "The result of your call is off too, which the fault above may explain.",
    Missed.ORIGINAL_NOT_RUN: "{name} was not run: ovdebug cannot pair its steps with GenAI's. Give an fp32 export as "
    "--reference.",
    Missed.UNPAIRED_INPUT: "{difference}. That may come from {model}, which has no partner in the original model.",
    Missed.NO_LAYERS: "Layers were not judged: the reference has none under this model's names and shapes.",
    Missed.BLOCK_OFF: "Some tokens in the middle of the prompt are off in {blocks}, where no module was found for it.",
    Missed.ROUNDING_HIDES: "Rounding may hide a fault in the middle of the prompt. {error}",
    Missed.NO_ROOM: "{blocks} could not be recorded for every token. {error}",
    Missed.PASS_SHAPE: "The settings and the kernels were not judged, since they would get the blame.",
    Missed.UNFINISHED_TRACE: "The recording did not finish.",
    Missed.SHORTER_TRACE: "The reference has {has} of the {wanted} steps that were asked for.",
    Missed.SEVERAL_RUNS: "The trace holds {runs} runs, and only the first was compared.",
    Missed.UNPAIRED_OUTPUTS: "The reference has no partner for these outputs: {names}.",
    Missed.NOT_FINITE: "Both sides have NaN or Inf in {name}, which compares nothing.",
    Missed.ONE_INFERENCE: "The model keeps state, and this reference has only its first inference. Give an IR as "
    "--reference, or for a language model a prompt with -p.",
    Missed.UNREAD_STATE: "query_state gives no values for {names}, so that state was not compared.",
    Missed.STATE_NOT_FINITE: "On the CPU in f32, the state {names} holds NaN or Inf, so it was not compared.",
    Missed.NO_VALUES: "The bundle holds no values, so nothing was compared here. Ask for one without --private.",
    Missed.BEYOND_THE_TRACE: "That machine made more calls or tokens than its trace holds, and those were not "
    "compared. Give a copy of its model with --model, and the original with --reference.",
    Missed.QUOTED: "{text}",
}


def why(entry: Coverage) -> str:
    values = {key: listing(x, 20) if isinstance(x, list | tuple) else x for key, x in entry.values.items()}
    return (f"{entry.model}: " if entry.model else "") + _WHY[entry.reason].format(**values)


def sentences(entries: Iterable[Coverage], has_calls: bool) -> tuple[str, ...]:
    """Return each sentence once, with the calls that it holds for."""
    calls: dict[str, dict[int, None]] = {}
    for entry in entries:
        calls.setdefault(why(entry), {}).update({} if entry.call is None else {entry.call: None})
    return tuple(f"{calls_text([*own])}: {line}" if has_calls and own else line for line, own in calls.items())


def calls_text(numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"Call {numbers[0]}"
    is_run = len(numbers) > 2 and numbers == [*range(numbers[0], numbers[-1] + 1)]
    return f"Calls {numbers[0]} to {numbers[-1]}" if is_run else f"Calls {listing(numbers)}"

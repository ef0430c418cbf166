"""The commands of the prompt. Each one's docstring is its help: the usage, a summary, then details."""

import inspect
from collections.abc import Callable
from itertools import count

from ovdebug.debugger.arguments import Target, parse_count, parse_target, parse_token, sliced
from ovdebug.debugger.breakpoints import Breakpoint, parse_breakpoint
from ovdebug.debugger.references import Compared, Reference
from ovdebug.debugger.timeline import KV_NAME, Timeline
from ovdebug.errors import OvdebugError
from ovdebug.formats.registry import save
from ovdebug.report.console import say, show_text
from ovdebug.report.steps import HEADER, step_row
from ovdebug.report.tables import table
from ovdebug.runners.step import Step
from ovdebug.tensors.preview import preview
from ovdebug.tensors.view import View
from ovdebug.text import counted, listing, nearest
from ovdebug.traces.patterns import kv_name

ALIASES = {"s": "step", "n": "step", "c": "continue", "p": "print", "b": "break", "q": "quit", "h": "help", "?": "help"}
_PRINTED_IN_FULL = 4


class Commands:
    """Runs lines of input. A command that fails raises, and leaves the generation as it was."""

    def __init__(self, timeline: Timeline, reference: Reference, max_new_tokens: int) -> None:
        self.timeline, self.reference, self.stepper = timeline, reference, timeline.stepper
        self.done = False
        self.table: dict[str, Callable[[str], None]] = {
            name.removeprefix("do_"): getattr(self, name) for name in vars(Commands) if name.startswith("do_")
        }
        self._limit = max_new_tokens
        self._breakpoints: dict[int, Breakpoint] = {}
        self._numbers = count(1)

    def run(self, line: str) -> None:
        if line.strip() and not line.lstrip().startswith("#"):
            word, *rest = line.strip().split(maxsplit=1)
            self._command(word)(rest[0] if rest else "")

    @property
    def position(self) -> str:
        return f"at {self.timeline.last}" if self.stepper.steps else "before step 0"

    def do_step(self, text: str) -> None:
        """step [N]
        Run N steps, or one.
        Step 0 reads the prompt. A breakpoint or a stop token ends it early; `step` goes on past either.
        """
        self._advance(parse_count(text, default=1))

    def do_continue(self, text: str) -> None:
        """continue
        Run until a breakpoint, a stop token or the limit of -n.
        Ctrl-C returns to the prompt, at the last whole step.
        """
        self._refuse(text, "continue")
        if not self.stepper.finished and self._advance(self._limit - len(self.stepper.steps)):
            return
        end = "a stop token" if self.stepper.finished else f"the limit of {counted(self._limit, 'token')}"
        show_text(f"\n{self.stepper.text}\n\nEnded by {end}. `step N` goes on, `back N` returns.")

    def do_back(self, text: str) -> None:
        """back [N]
        Undo N steps, or one, with what was forced or assigned in them.
        """
        self.timeline.back(parse_count(text, default=1))
        show_text(self.position)

    def do_force(self, text: str) -> None:
        r"""force TOKEN
        Run the next step, and take this token whatever the model prefers.
        TOKEN is an id or one token's text: force 504, force " blue", force "\n". To replace the last token, go
        `back` first.
        """
        self._advance(1, self.stepper.token_id(parse_token(text)))

    def do_top(self, text: str) -> None:
        """top [N]
        Show the N likeliest tokens of the last step, or five.
        """
        step = self.timeline.last
        rows: list[list[object]] = [[f"step {step.index}", "prob", "logit", ""]]
        for one in step.top(parse_count(text, default=5)):
            taken = "taken" if one.token_id == step.token_id else ""
            rows.append([f"{one.token_id}[{one.text}]", f"{one.probability:.1%}", f"{one.logit:.3f}", taken])
        show_text(table(rows, "<>>"))

    def do_tokens(self, text: str) -> None:
        """tokens
        Show the tokens of the prompt and of the reply so far.
        """
        self._refuse(text, "tokens")
        prompt, steps = self.stepper.prompt_ids, self.stepper.steps
        show_text(f"prompt ({len(prompt)}): {' '.join(map(self.stepper.vocabulary.label, prompt))}")
        show_text(f"reply ({len(steps)}): {' '.join(step.label + '(forced)' * step.forced for step in steps)}")
        show_text(f"text: {self.stepper.text!r}")

    def do_layers(self, text: str) -> None:
        """layers [NAME]
        List the names of the tensors, or those that match.
        A NAME is a whole name, its end (layers.3.mlp), or a pattern: * stays in one dotted part, ** crosses parts.
        """
        show_text("\n".join(self.timeline.resolve(text) if text else self.timeline.names))

    def do_print(self, text: str) -> None:
        """print NAME[slice]
        Show a module's output, an input or the logits of the last step.
        For example: print logits[0, -1, :8], print input_ids, print model.layers.*, print kv.3.key[0, 1].
        """
        target = self._target(text, "print", file=False)
        tensors = self._tensors(target)
        for name, view in tensors.items():
            shown = preview(sliced(view, target.index), self._label(name, target.index))
            show_text(shown if len(tensors) <= _PRINTED_IN_FULL else shown.summary)

    def do_kv(self, text: str) -> None:
        """kv LAYER
        Show the keys and values that block number LAYER has cached.
        Each is [batch, heads, tokens, head size]. `print` and `save` know them as kv.LAYER.key and kv.LAYER.value.
        """
        layer = parse_count(text, least=0)
        for part, values in self.stepper.kv(layer)._asdict().items():
            show_text(preview(values, kv_name(layer, part)))

    def do_break(self, text: str) -> None:
        """break [CONDITION]
        Stop after each step that meets a condition. Alone, list the breakpoints.
          step N           step N has run
          token TOKEN      the token is this id, or this text with or without a leading space
          text TEXT        the reply has gained this text, which may span tokens
          nan              any tensor has a NaN or an Inf
          margin X         the best logit leads the next by less than X
          mismatch [NAME]  any tensor, or one of these, differs from the reference's
          divergence       the reference prefers another token
        """
        listed = self._breakpoints
        if text:
            added = parse_breakpoint(text, self.timeline, self.reference)
            listed = {next(self._numbers): added}
            self._breakpoints |= listed
        show_text("\n".join(f"breakpoint {n}: {one.condition}" for n, one in listed.items()) or "No breakpoints.")

    def do_delete(self, text: str) -> None:
        """delete [N]
        Remove breakpoint N, or all.
        """
        numbers = [parse_count(text)] if text else list(self._breakpoints)
        for number in numbers:
            if self._breakpoints.pop(number, None) is None:
                raise OvdebugError(f"There is no breakpoint {number}. `break` lists them.")
        show_text(f"Deleted {counted(len(numbers), 'breakpoint')}.")

    def do_compare(self, text: str) -> None:
        """compare NAME [FILE]
        Compare tensors of the last step with the reference's, or one with a file.
        A model that is the reference is fed the tokens taken here, forced ones too.
        """
        results = self._compared(self._target(text, "compare", index=False))
        for name, result in results.items():
            show_text(f"{self._label(name)}: {result.comparison if len(results) == 1 else result.comparison.summary}")

    def do_assign(self, text: str) -> None:
        """assign NAME [FILE]
        Run the last step again with the reference's values, or a file's, in place of these tensors.
        If the fault goes away, it arose at or before them. Earlier steps, and their part of the KV cache, stay.
        """
        target = self._target(text, "assign", index=False)
        if KV_NAME.fullmatch(target.name):
            raise OvdebugError("The KV cache cannot be assigned here. Assign the projection that feeds it.")
        results, before = self._compared(target), self.timeline.last
        for name, result in results.items():
            if result.comparison.problem:
                raise OvdebugError(f"{name} was not assigned: {result.comparison.problem}.")
        after = self.timeline.assign({name: result.expected for name, result in results.items()})
        for name, result in results.items():
            show_text(f"assigned {name}, which was: {result.comparison.summary}")
        show_text(f"before: {before}\nafter:  {after}")
        if self.timeline.non_finite:
            show_text(f"!! {self.timeline.non_finite}")

    def do_save(self, text: str) -> None:
        """save NAME[slice] FILE
        Write a tensor of the last step, in the format that the suffix names.
        """
        target = self._target(text, "save", file=True)
        [(name, view)] = self._tensors(target).items()
        save(str(target.file), sliced(view, target.index))
        show_text(f"wrote {self._label(name, target.index)} to {target.file}")

    def do_help(self, text: str) -> None:
        """help [COMMAND]
        List the commands, or explain one.
        """
        if text:
            show_text(inspect.getdoc(self._command(text)))
            return
        show_text(table([help_lines(command)[:2] for command in self.table.values()]))
        show_text("Short forms: s, c, p, b, q. Tab completes commands and names. `help COMMAND` says more.")

    def do_quit(self, text: str) -> None:
        """quit
        Leave. Ctrl-D does too.
        """
        self.done = True

    def _command(self, word: str) -> Callable[[str], None]:
        if (command := self.table.get(ALIASES.get(word, word))) is None:
            raise OvdebugError(f"There is no command {word!r}. Closest: {nearest(word, self.table)}. `help` lists all.")
        return command

    def _advance(self, steps: int, force: int | None = None) -> bool:
        """Run steps, and return whether a breakpoint stopped them."""
        for done in range(steps):
            step = self.timeline.advance(force)
            show_text(step_row(step) if done else f"{HEADER}\n{step_row(step)}")
            non_finite = self.timeline.non_finite
            reasons = self._reasons(step)
            if non_finite and not any(non_finite in reason for reason in reasons):
                show_text(f"!! {non_finite}")
            if reasons:
                show_text("\n".join(reasons))
                return True
            if step.is_stop:
                break
        return False

    def _reasons(self, step: Step) -> list[str]:
        reasons = []
        for number, point in self._breakpoints.items():
            try:
                if reason := point.reason(step):
                    reasons.append(f"stopped at step {step.index} by breakpoint {number} ({point.condition}): {reason}")
            except OvdebugError as error:
                # Running on would pass for "nothing found".
                reasons.append(f"stopped at step {step.index}: breakpoint {number} cannot be checked. {error}")
        return reasons

    def _refuse(self, text: str, command: str) -> None:
        if text:
            raise OvdebugError(f"`{command}` takes nothing after it.")

    def _target(self, text: str, command: str, *, index: bool = True, file: bool | None = None) -> Target:
        usage = help_lines(self.table[command])[0]
        target = parse_target(text, usage)
        if (target.index is not None and not index) or file not in (None, bool(target.file)):
            raise OvdebugError(f"Usage: {usage}")
        return target

    def _tensors(self, target: Target) -> dict[str, View]:
        names = self.timeline.resolve(target.name)
        if target.file and len(names) > 1:
            raise OvdebugError(f"A file holds one tensor, but {target.name!r} means {listing(names, 3)}. Choose one.")
        if not (tensors := self.timeline.tensors(names)):
            raise OvdebugError(f"{listing(names, 3)} gave no values at step {self.timeline.last.index}.")
        return tensors

    def _compared(self, target: Target) -> dict[str, Compared]:
        tensors = self._tensors(target)
        if target.file:
            return {name: self.reference.compare_file(target.file, name, view) for name, view in tensors.items()}
        if KV_NAME.fullmatch(target.name):
            raise OvdebugError("The KV cache is compared with a file only. Compare the projection that feeds it.")
        results = self.reference.compare(self.timeline.stepper.run, self.timeline.fed, tensors)
        if missing := [name for name in tensors if name not in results]:
            say(f"note: the reference has no {listing(missing)}.")
        return results

    def _label(self, name: str, index: str | None = None) -> str:
        assigned = " (assigned)" if name in self.timeline.assigned else ""
        return f"step {self.timeline.last.index} {name}{'' if index is None else f'[{index}]'}{assigned}"


def help_lines(command: Callable[[str], None]) -> list[str]:
    return (inspect.getdoc(command) or "").splitlines()

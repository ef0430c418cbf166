"""The commands of the prompt. Each one's docstring is its help: the usage, a summary, then details."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from itertools import count

import numpy as np

from ovdebug.debugger.arguments import (
    Target,
    parse_count,
    parse_target,
    parse_text,
    parse_tokens,
    plain_target,
    sliced,
    split_assignment,
)
from ovdebug.debugger.attention import attention_text
from ovdebug.debugger.breakpoints import Breakpoint, parse_breakpoint
from ovdebug.debugger.expressions import Scope, value_text
from ovdebug.debugger.references import Compared, StepReference
from ovdebug.debugger.timeline import Timeline
from ovdebug.errors import OvdebugError
from ovdebug.formats.registry import save
from ovdebug.formats.stored import Stored
from ovdebug.report.console import say, show_text
from ovdebug.report.steps import HEADER, step_row
from ovdebug.report.tables import table
from ovdebug.runners.step import Step
from ovdebug.tensors.convert import as_view, conform
from ovdebug.tensors.preview import preview
from ovdebug.tensors.view import View
from ovdebug.text import counted, listing, nearest
from ovdebug.traces.patterns import kv_name

ALIASES = {"s": "step", "n": "step", "c": "continue", "p": "print", "b": "break", "q": "quit", "h": "help", "?": "help"}
ALIASES |= {"next": "step", "w": "where", "bt": "where", "exit": "quit"}
_PRINTED_IN_FULL = 4
# How many of the latest tokens `where` shows.
_CONTEXT = 12


class Commands:
    """Runs lines of input. A command that fails raises, and leaves the generation as it was."""

    def __init__(self, timeline: Timeline, reference: StepReference, max_new_tokens: int) -> None:
        self.timeline, self.reference, self.stepper = timeline, reference, timeline.stepper
        self.done = False
        self.table: dict[str, Callable[[str], None]] = {
            name.removeprefix("do_"): getattr(self, name) for name in vars(Commands) if name.startswith("do_")
        }
        self._limit = max_new_tokens
        self._breakpoints: dict[int, Breakpoint] = {}
        self._numbers = count(1)
        self._scope = Scope(timeline, reference)
        # Why the run stopped at the last step.
        self._stopped: list[str] = []

    def run(self, line: str) -> None:
        if not (line := line.strip()) or line.startswith("#"):
            return
        word, rest = [*line.split(maxsplit=1), ""][:2]
        # `b = 1` sets a variable, although b is a command.
        is_command = ALIASES.get(word, word) in self.table and not re.match(r"[-+*/]?=", rest)
        if line.startswith("!") or (not is_command and self._scope.is_python(line)):
            self.do_python(line.removeprefix("!"))
        else:
            self._command(word)(rest)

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
        self._stopped = []
        show_text(self.position)

    def do_restart(self, text: str) -> None:
        """restart [PROMPT]
        Go back to before step 0, with the same prompt or another.
        What was forced or assigned is undone. Breakpoints and variables stay, and nothing is compiled again.
        """
        self.timeline.restart(parse_text(text) if text else None)
        if text:
            self.reference.reopen(self.timeline.opening)
        self._stopped = []
        show_text(f"{self.position}, with {counted(len(self.stepper.prompt_ids), 'prompt token')}")

    def do_where(self, text: str) -> None:
        """where
        Show where the generation stands, why it stopped, and what was changed on the way.
        """
        self._refuse(text, "where")
        timeline, steps = self.timeline, self.stepper.steps
        ids = [*self.stepper.prompt_ids, *self.stepper.tokens]
        latest = " ".join(map(self.stepper.vocabulary.label, ids[-_CONTEXT:]))
        lengths = f"{counted(len(self.stepper.prompt_ids), 'prompt token')} and {len(steps)} of the reply"
        lines = [self.position, f"after {lengths}: {'... ' * (len(ids) > _CONTEXT)}{latest}", *self._stopped]
        for step in steps:
            if assigned := timeline.assignments.get(step.index):
                lines.append(f"step {step.index} has assigned values in {listing(list(assigned), 3)}")
            if step.forced:
                lines.append(f"step {step.index} was forced to take {step.label}")
        show_text("\n".join([*lines, f"x is {timeline.current}"]))

    def do_force(self, text: str) -> None:
        r"""force TEXT | ID...
        Run the next steps, and take these tokens whatever the model prefers.
        For example: force 504, force 504 30, force " blue", force " is blue.\n". A breakpoint does not end it
        early. To replace the last token, go `back` first.
        """
        tokens = parse_tokens(text)
        ids = self.stepper.ids_of(tokens) if isinstance(tokens, str) else [*map(self.stepper.token_id, tokens)]
        self._advance(len(ids), ids)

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
        """print NAME[slice] | EXPRESSION
        Show tensors of the last step, or the value of a Python expression.
        For example: print logits[0, -1, :8], print input_ids, print model.layers.*, print kv.3.key[0, 1],
        print x.max(). `help python` says what an expression can use.
        """
        if not text:
            raise OvdebugError(f"Usage: {help_lines(self.do_print)[0]}")
        target = plain_target(text)
        if target is None or not self._scope.means_tensors(target.name):
            show_text(value_text(self._scope.evaluate(text), text))
            return
        tensors = self._tensors(target)
        for name, view in tensors.items():
            shown = preview(sliced(view, target.index), self._label(name, target.index))
            show_text(shown if len(tensors) <= _PRINTED_IN_FULL else shown.summary)
        self._look_at(tensors)

    def do_python(self, text: str) -> None:
        """python STATEMENT
        Run Python, as does a line that starts with ! or is no command.
          x                     the tensor that was last printed, compared or assigned, or that a breakpoint named
          logits, layers.3.mlp  any tensor of the last step, by its name or the end of it
          t["layers.*.mlp"]     the same by a string; a pattern gives a dict
          ref.x, ref.logits     the reference's, in all those ways
          attention(3)          the weights of block 3, as [heads, queries, tokens]
          np, step, tokens, prompt_ids
        For example: p abs(x - ref.x).max(), p np.argsort(-logits[0, -1])[:5], before = layers.3.mlp.
        Tensors are read-only NumPy arrays. Variables stay until the end.
        """
        if (value := self._scope.execute(text)) is not None:
            show_text(value_text(value, text.strip()))

    def do_attention(self, text: str) -> None:
        """attention BLOCK [HEAD [POSITION]]
        Show what the token that the last step read attends to.
        Each head's three heaviest tokens are listed, or with HEAD that head's in their order.
        At step 0, POSITION chooses another token of the prompt. The weights are computed again from the step's tensors,
        and are shown only if they explain the block's output.
        """
        numbers: list[int | None] = [parse_count(word, least=0) for word in text.split()]
        block, head, position = [*numbers, None, None, None][:3]
        if block is None or len(numbers) > 3:
            raise OvdebugError(f"Usage: {help_lines(self.do_attention)[0]}")
        show_text(attention_text(self.timeline, block, head, position))

    def do_kv(self, text: str) -> None:
        """kv LAYER
        Show the keys and values that block number LAYER has cached.
        Each is [batch, heads, tokens, head size]. Other commands know them as kv.LAYER.key and kv.LAYER.value.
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
          if EXPRESSION    the expression is true, as in: break if abs(layers.3.mlp).max() > 100
        """
        listed = self._breakpoints
        if text:
            added = parse_breakpoint(text, self.timeline, self.reference, self._scope)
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
        self._look_at(results)

    def do_assign(self, text: str) -> None:
        """assign NAME [FILE | = EXPRESSION]
        Put the reference's values, a file's or an expression's in place of these tensors.
        The last step runs again with them. If the fault goes away, it arose at or before them. Earlier steps, and
        their part of the KV cache, stay.
        The cache itself (kv.3.key, kv.3.*, kv.**) is replaced for all tokens so far, and the next step reads it.
        """
        before = self.timeline.last
        if sides := split_assignment(text):
            results = self._evaluated(*sides)
        else:
            results = self._compared(self._target(text, "assign", index=False))
        for name, result in results.items():
            if result.comparison.problem:
                raise OvdebugError(f"{name} was not assigned: {result.comparison.problem}.")
        after = self.timeline.assign({name: result.expected for name, result in results.items()})
        for name, result in results.items():
            show_text(f"assigned {name}, which was: {result.comparison.summary}")
        self._look_at(results)
        if after is before:
            show_text(f"Step {before.index} stays as it was. The next step reads this cache.")
            return
        self._stopped = []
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
        show_text("Short forms: s or next, c, p, b, w, q. Tab completes commands and names. `help COMMAND` says more.")

    def do_quit(self, text: str) -> None:
        """quit
        Leave. Ctrl-D does too.
        """
        self.done = True

    def _command(self, word: str) -> Callable[[str], None]:
        if (command := self.table.get(ALIASES.get(word, word))) is None:
            raise OvdebugError(f"There is no command {word!r}. Closest: {nearest(word, self.table)}. `help` lists all.")
        return command

    def _advance(self, steps: int, forced: Sequence[int] = ()) -> bool:
        """Run steps, and return whether a breakpoint stopped them."""
        for done in range(steps):
            step = self.timeline.advance(forced[done] if forced else None)
            show_text(step_row(step) if done else f"{HEADER}\n{step_row(step)}")
            non_finite, self._stopped = self.timeline.non_finite, []
            reasons = self._stopped = self._reasons(step)
            if non_finite and not any(str(non_finite) in reason for reason in reasons):
                show_text(f"!! {non_finite}")
            if reasons:
                show_text("\n".join(reasons))
            if (reasons or step.is_stop) and not forced:
                return bool(reasons)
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
        names = self.timeline.resolve(self.timeline.current if target.name == "x" else target.name)
        if target.file and len(names) > 1:
            raise OvdebugError(f"A file holds one tensor, but {target.name!r} means {listing(names, 3)}. Choose one.")
        if not (tensors := self.timeline.tensors(names)):
            raise OvdebugError(f"{listing(names, 3)} gave no values at step {self.timeline.last.index}.")
        return tensors

    def _compared(self, target: Target) -> dict[str, Compared]:
        tensors = self._tensors(target)
        if target.file:
            return {name: self.reference.compare_file(target.file, name, view) for name, view in tensors.items()}
        results = self.reference.compare(self.timeline.stepper.run, self.timeline.fed, tensors)
        if missing := [name for name in tensors if name not in results]:
            say(f"note: the reference has no {listing(missing)}.")
        return results

    def _evaluated(self, pattern: str, expression: str) -> dict[str, Compared]:
        """Compare tensors with an expression's value. A single number stands for a tensor that is full of it."""
        tensors, value = self._tensors(Target(pattern, None, None)), self._scope.evaluate(expression)
        results = {}
        for name, view in tensors.items():
            is_number = isinstance(value, int | float | np.number)
            expected = as_view(np.full(view.shape, value) if is_number else value)
            fitted = View.of_array(np.array(conform(expected, view.element, view.shape)))
            results[name] = self.reference.compare_values(name, view, Stored(fitted))
        return results

    def _look_at(self, names: Collection[str]) -> None:
        if len(names) == 1:
            [self.timeline.current] = names

    def _label(self, name: str, index: str | None = None) -> str:
        assigned = " (assigned)" if name in self.timeline.assigned else ""
        return f"step {self.timeline.last.index} {name}{'' if index is None else f'[{index}]'}{assigned}"


def help_lines(command: Callable[[str], None]) -> list[str]:
    return (inspect.getdoc(command) or "").splitlines()

"""From the arguments of `diagnose` to its result, under one release."""

from dataclasses import replace
from pathlib import Path

from ovdebug.checks.coverage import Missed
from ovdebug.diagnosis.diagnoser import Diagnoser
from ovdebug.diagnosis.outputs.bug_report import Reporter
from ovdebug.diagnosis.result import Diagnosis
from ovdebug.errors import Interrupted, caveats
from ovdebug.experiments.lab import Lab
from ovdebug.references.opening import reference_of
from ovdebug.releases.release import Release
from ovdebug.subjects.arguments import Arguments
from ovdebug.subjects.cases import subjects_of_case
from ovdebug.subjects.flags import subject_of_flags
from ovdebug.subjects.pasted import subject_of_replies, subjects_of_transcript


def run_diagnosis(lab: Lab, asked: Arguments, release: Release | None) -> tuple[Diagnoser, Diagnosis]:
    lab.warnings = []
    reporter = None if asked.reproducer is None else Reporter(lab, Path(asked.reproducer), asked.private)
    with caveats() as warned:
        reference = None if asked.reference is None else reference_of(asked.reference)
        options = asked.portable, reporter.reproduce if reporter else None, asked.max_kl, asked.thorough
        diagnoser = Diagnoser(lab, reference, asked.max_new_tokens, *options)
        if asked.is_case:
            subjects, diagnoser.coverage = subjects_of_case(lab, asked, release)
        elif asked.is_transcript:
            subjects, diagnoser.coverage = subjects_of_transcript(lab, asked, release)
        elif asked.reply:
            subjects = [subject_of_replies(lab, asked, release)]
        else:
            subjects = [subject_of_flags(lab, asked, release, reference.trace if reference else None)]
        try:
            diagnoser.diagnose(subjects)
        except KeyboardInterrupt:
            if not diagnoser.opened:
                raise
            raise Interrupted(diagnoser.result(Missed.INTERRUPTED)) from None
    lab.warnings[:0] = warned
    result = diagnoser.result()
    return diagnoser, replace(
        result, remarks=(*result.remarks, *reporter.report(result, release))
    ) if reporter else result

"""`modelkiln report`"""

import os
from collections.abc import Sequence

from modelkiln_runtime.files import write_atomically
from pipeline.commands.table import Parser
from pipeline.display.as_json import print_json
from pipeline.display.timeline import read_timeline
from pipeline.project import Project
from pipeline.releases.report import markdown, page
from pipeline.releases.report.inspection import inspect
from pipeline.releases.report.rows import gather
from pipeline.variables import take_variables


def main(arguments: Sequence[str]) -> int:
    variables, arguments = take_variables(arguments)
    parser = Parser("report").with_json()
    parser.add_argument("--markdown", action="store_true", help="print the table as Markdown, and write no page")
    parser.add_argument("--quick", action="store_true", help="run no unit: leave out kernel times and warp pictures")
    options = parser.parse_args(arguments)
    if options.markdown and options.json:
        parser.error("give --markdown or --json, not both")
    with Project.here(variables) as project:
        target, timeline = project.target.name, read_timeline(project.paths)
        models, releases = gather(project)
        if options.markdown:
            print(markdown.render(target, models), end="")
            return 0
        inspected = {} if options.quick else inspect(project, releases)
    if options.json:
        kernels = {model: {unit: each.kernels for unit, each in units.items()} for model, units in inspected.items()}
        print_json(target=target, models=models, kernels=kernels, timeline=timeline)
        return 0
    texts = {"html": page.render(target, models, inspected, timeline), "md": markdown.render(target, models)}
    for suffix, text in texts.items():
        write_atomically(path := project.paths.report(suffix), text.encode(errors="replace"))
        print(f"wrote {os.path.relpath(path)}")
    return 0

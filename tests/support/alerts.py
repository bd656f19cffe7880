"""The shipped alert rules, evaluated by Prometheus's own `promtool`."""

import re
import subprocess
import tempfile
from pathlib import Path

import yaml

from tests.support.programs import require

RULES = Path(__file__).parents[2] / "deploy" / "prometheus-alerts.yaml"
SCRAPE_S = 15


def assert_firing(cases):
    """Each case has series, as values by name, and the alerts that have fired by its last minute."""
    tests = []
    for series, minutes, alerts in cases:
        ever_fired = f'group by (alertname) (max_over_time(ALERTS{{alertstate="firing"}}[{minutes + 1}m]))'
        samples = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in alerts]
        series = {'up{job="tidegate"}': "1x200"} | series
        tests.append(
            {
                "interval": f"{SCRAPE_S}s",
                "input_series": [{"series": name, "values": values} for name, values in series.items()],
                "promql_expr_test": [
                    {"expr": ever_fired, "eval_time": f"{minutes}m", "exp_samples": samples}
                ],
            }
        )
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        yaml.safe_dump({"rule_files": [str(RULES)], "evaluation_interval": "15s", "tests": tests}, file)
        done = subprocess.run(
            [require("promtool"), "test", "rules", file.name], capture_output=True, text=True
        )
    assert done.returncode == 0, done.stdout + done.stderr


def series_in_rules():
    return set(re.findall(r"tidegate_\w+", RULES.read_text()))

"""A test inside the network namespace has the same outcome outside it. These start no Ray."""

import sys

import pytest

from tests.integrations.ray import isolation


def outcome_of(body, tmp_path):
    file = tmp_path / "test_inner.py"
    file.write_text(f"import pytest\n\ndef test_inner():\n    {body}\n")
    return isolation.run([sys.executable, "-m", "pytest", *isolation.OPTIONS, file])


@pytest.mark.slow
def test_a_skip_inside_is_a_skip_with_its_reason(tmp_path):
    outcome = outcome_of("pytest.skip('SeaweedFS is missing')", tmp_path)
    with pytest.raises(pytest.skip.Exception, match=r"^SeaweedFS is missing$"):
        isolation.report(*outcome)


@pytest.mark.slow
def test_a_failure_inside_is_a_failure(tmp_path):
    outcome = outcome_of("pytest.fail('SeaweedFS is missing')", tmp_path)
    with pytest.raises(AssertionError, match="1 failed"):
        isolation.report(*outcome)

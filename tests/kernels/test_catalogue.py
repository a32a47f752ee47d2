import pytest

import rocroller as rr
from tests.kernels.catalogue import CASES, assert_matches


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_numpy(name, device):
    case = CASES[name]
    assert_matches(rr.kernel(**case.options)(case.function)(*case.args), case.expected())

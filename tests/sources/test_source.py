"""A source says what to do where it is taken for a loader."""

import numpy as np
import pytest
from support.reading import count_to

import shmloader as sl

SOURCES = [count_to(3), count_to(3).map(abs), sl.from_arrays(np.arange(3)), sl.mix([range(3)])]


@pytest.mark.parametrize("source", SOURCES, ids=repr)
def test_looping_over_it_names_the_loader(source):
    with pytest.raises(TypeError, match=r"loop over Loader\(source\)"):
        list(source)


@pytest.mark.parametrize("source", SOURCES, ids=repr)
def test_a_stage_of_other_libraries_names_the_option(source):
    with pytest.raises(AttributeError, match=r"Loader\(source, batch_size="):
        source.batch(2)
    with pytest.raises(AttributeError, match=r"Loader\(source, shuffle=True"):
        source.shuffle()
    with pytest.raises(AttributeError, match="no attribute 'zzz'"):
        source.zzz()


def test_a_sampler_shows_in_the_repr():
    assert repr(sl.from_sequence(range(3), sampler=[0])) == "from_sequence(<range of 3>, sampler=<list>)"

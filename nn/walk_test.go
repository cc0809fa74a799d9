package nn_test

import (
	"slices"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

func namesOf[T any](list []nn.Named[T]) (names []string) {
	for _, named := range list {
		names = append(names, named.Name)
	}
	return names
}

type nesting map[string][]nesting

type Embedded struct{ Inner *sherd.Param }

type tangle struct {
	Embedded
	QKVProj   *nn.Linear
	hidden    [1]scale
	ByName    map[string]nn.Module
	Renamed   *sherd.Param `sherd:"w"`
	Flattened *scale       `sherd:""`
	Skipped   *sherd.Param `sherd:"-"`
	Tied      *sherd.Param
	Boxed     any
	Norm      *nn.BatchNorm
	Self      *tangle
	Absent    *nn.Linear
	Nesting   nesting
	Session   *sherd.Session
	Optimizer *optim.SGD
}

func TestWalkFindsEachVariableOnce(t *testing.T) {
	s := open(t)
	param := func() *sherd.Param { return sherd.NewParam(s, sherd.Init{}) }
	m := &tangle{
		Embedded: Embedded{param()}, QKVProj: nn.NewLinear(s, 1, 1), hidden: [1]scale{{param()}},
		ByName: map[string]nn.Module{"b": newScale(s, 1), "a": newScale(s, 1)}, Renamed: param(), Flattened: newScale(s, 1),
		Skipped: param(), Boxed: scale{param()}, Norm: nn.NewBatchNorm(s, 1), Nesting: nesting{"a": {nil}}, Session: s,
		Optimizer: optim.NewSGD([]*sherd.Param{param()}),
	}
	m.Tied, m.Self, m.QKVProj.Bias = m.QKVProj.Weight, m, nil
	for _, names := range [][2][]string{
		{namesOf(nn.NamedParams(m)), {
			"inner", "qkv_proj.weight", "hidden.0.factor", "by_name.a.factor", "by_name.b.factor", "w", "factor", "boxed.factor",
			"norm.weight", "norm.bias",
		}},
		{namesOf(nn.NamedStates(m)), {"norm.running_mean", "norm.running_var"}},
		{namesOf(nn.NamedModules(m)), {"", "", "qkv_proj", "hidden.0", "by_name.a", "by_name.b", "", "norm"}},
		{namesOf(nn.NamedParams(nil)), nil},
	} {
		if !slices.Equal(names[0], names[1]) {
			t.Errorf("got %q, want %q", names[0], names[1])
		}
	}
}

func TestWalkRefusesEndlessNesting(t *testing.T) {
	loop := []any{nil}
	loop[0] = loop
	refuses(t, func() { nn.Params(loop) }, "nested more than 1000")
}

package train

import (
	"reflect"
	"testing"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/internal/bridge"
	"github.com/sherd-ml/sherd/internal/testing/testkit"
	"github.com/sherd-ml/sherd/models"
	"github.com/sherd-ml/sherd/nn"
)

// Compiling ahead gains only if the rehearsal's kernels are the step's.
func TestARehearsalHasTheKernelsAndWeightsOfTheStep(t *testing.T) {
	config, err := models.Preset("micro")
	testkit.Must(t, err)
	setup := Setup{Device: "cpu", DType: "bfloat16", Memory: 1 << 30}
	testkit.Must(t, withJob(t.Context(), "", setup, 0, Monitor{}, func(j *job) error {
		recipe, l := Recipe{Setup: j.Setup, Source: &models.Source{Config: config}}, fullLoad(4, 16, 2, 1)
		fit, err := planner{recipe: recipe, load: l, ranks: 1, shortages: map[int]*sherd.MemoryError{}}.choose(recipe.ways(l, 1))
		testkit.Must(t, err)
		trainer, _, err := j.newTrainer(recipe, l)
		testkit.Must(t, err)
		trainer.settle()
		for _, p := range nn.NamedParams(trainer.Model) {
			if !bridge.Param(p.Value).Var().HasValue() {
				t.Errorf("%s was not read beside the compiler", p.Name)
			}
		}
		c, err := l.largest(1, 2)
		testkit.Must(t, err)
		testkit.Must(t, c.try(trainer))
		updates, err := c.observe(trainer)
		testkit.Must(t, err)
		actual := rehearsalOf(trainer, updates[0])
		if len(actual.plans) != 2 || len(fit.rehearsal.plans) != 2 {
			t.Fatalf("an update of two micro-batches has %d plans, and its rehearsal %d", len(actual.plans), len(fit.rehearsal.plans))
		}
		for i, p := range actual.plans {
			if !reflect.DeepEqual(p.Steps, fit.rehearsal.plans[i].Steps) {
				t.Errorf("plan %d is not the one that was rehearsed", i)
			}
		}
		return nil
	}))
}

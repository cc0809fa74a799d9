package nn_test

import (
	"fmt"
	"log"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/nn"
)

type MLP struct{ Up, Down *nn.Linear }

func (m *MLP) Forward(x *sherd.Tensor) *sherd.Tensor { return m.Down.Forward(m.Up.Forward(x).GELU()) }

// A model is a plain struct.
func Example() {
	s, err := sherd.NewSession(sherd.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	m := &MLP{nn.NewLinear(s, 4, 16), nn.NewLinear(s, 16, 2)}
	m.Down.Bias = nil
	for _, p := range nn.NamedParams(m) {
		fmt.Println(p.Name, p.Value.Shape())
	}
	// Output:
	// up.weight [16 4]
	// up.bias [16]
	// down.weight [2 16]
}

// Hooks and checkpointing take effect at a module's boundary, which Call marks.
func ExampleCall() {
	s, err := sherd.NewSession(sherd.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer s.Close()

	m := &MLP{nn.NewLinear(s, 4, 16), nn.NewLinear(s, 16, 2)}
	if err := nn.Checkpoint(s, m); err != nil {
		log.Fatal(err)
	}
	nn.AfterForward(s, m, func(x, y *sherd.Tensor) *sherd.Tensor {
		fmt.Println(x.Type(), "to", y.Type())
		return nil
	})
	nn.Call(m, sherd.Rand(s, 8, 4)).Sum().Backward()
	// Output: float32[8,4] to float32[8,2]
}

// Package vision is what the examples resnet and vit share: their flags, their images and their training loop.
package vision

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"os"
	"path/filepath"
	"strings"

	"github.com/sherd-ml/sherd"
	"github.com/sherd-ml/sherd/checkpoint"
	"github.com/sherd-ml/sherd/data"
	"github.com/sherd-ml/sherd/dist"
	"github.com/sherd-ml/sherd/hub"
	"github.com/sherd-ml/sherd/nn"
	"github.com/sherd-ml/sherd/optim"
)

// Network is a classifier of images, and what training must know of it.
type Network struct {
	// Model takes [batch, 3, Side, Side], from which each colour's Mean has been taken, in units of its Deviation.
	Model           nn.Module
	Side            int
	Mean, Deviation [3]float32
	// Blocks are the modules that are sharded on their own.
	Blocks []any
	// Head is the name of the last layer, and Known the number of classes that its published weights have.
	Head  string
	Known int
	// Describe writes the names of the classes into the model's config.json.
	Describe func(config map[string]any, classes []string)
}

// Builder makes the network that a published model's folder describes, with no weights yet, or without a folder a small one.
type Builder func(s *sherd.Session, folder string, classes int) (*Network, error)

// Settings are the command's flags.
type Settings struct {
	Model, Data, Out string
	Steps, Batch     int
	LR               float64
}

// Main runs the command, as one rank of a job or alone.
func Main(build Builder) {
	log.SetFlags(0)
	var set Settings
	flag.StringVar(&set.Model, "model", "", "a published model's folder or hub id; by default, a small new one")
	flag.StringVar(&set.Data, "data", "", "a folder that has a folder of images for each class; by default, images that it makes")
	flag.StringVar(&set.Out, "out", "", "the folder to save the model in")
	flag.IntVar(&set.Steps, "steps", 0, "how many steps to train; by default, three passes over the images")
	flag.IntVar(&set.Batch, "batch", 32, "the images in a step, over all ranks")
	flag.Float64Var(&set.LR, "lr", 0, "the peak learning rate; by default 1e-4, or 2e-3 for a new model")
	device := flag.String("device", "cpu", "cpu or cuda")
	flag.Parse()
	if flag.NArg() > 0 || set.Steps < 0 || set.Batch < 1 || !(set.LR >= 0) {
		log.Fatal("the command takes only flags, and their numbers must be positive; -h lists them")
	}
	if err := run(build, set, *device); err != nil {
		log.Fatal(err)
	}
}

func run(build Builder, set Settings, device string) error {
	s, err := sherd.NewSession(sherd.Options{Device: device, Seed: 1})
	if err != nil {
		return err
	}
	defer s.Close()
	world, err := dist.Join(s, dist.Options{})
	if err != nil {
		return err
	}
	losses, err := Train(world, build, set)
	if err != nil {
		world.Fail(err)
		return err
	}
	if err := world.Close(); err != nil || world.Rank() > 0 {
		return err
	}
	return json.NewEncoder(os.Stdout).Encode(map[string]float64{"first_loss": losses[0], "last_loss": losses[len(losses)-1]})
}

// ReadJSON decodes a file of a model's folder.
func ReadJSON(folder, name string, into any) error {
	text, err := os.ReadFile(filepath.Join(folder, name))
	if err == nil {
		err = json.Unmarshal(text, into)
	}
	if err != nil {
		return fmt.Errorf("the model's %s: %w", name, err)
	}
	return nil
}

// Download returns the folder of a published model.
func Download(model string) (string, error) {
	return hub.Download(context.Background(), model, hub.Options{Also: []string{"preprocessor_config.json"}})
}

// Open builds and shards a network. Each rank then reads its own part of any published weights. For another number of classes
// the head starts afresh.
func Open(world *dist.Group, build Builder, folder string, classes int) (*Network, error) {
	var n *Network
	var err error
	if failure := sherd.Try(func() { n, err = build(world.Session(), folder, classes) }); failure != nil || err != nil {
		return nil, errors.Join(failure, err)
	}
	for _, unit := range append(n.Blocks, n.Model) {
		if err := dist.Shard(unit, world, dist.Policy{}); err != nil {
			return nil, err
		}
	}
	if folder == "" {
		return n, nil
	}
	isFresh := func(name string) bool { return classes != n.Known && strings.HasPrefix(name, n.Head+".") }
	var left checkpoint.Left
	err = checkpoint.Import(folder, n.Model, checkpoint.Cast(), checkpoint.Partial(&left), checkpoint.Rename(func(stored string) string {
		if isFresh(stored) {
			return ""
		}
		return stored
	}))
	for _, name := range append(left.Missing, left.Unused...) {
		if !isFresh(name) {
			return nil, fmt.Errorf("the weights in %s are another model's: only one of the two has %s", folder, name)
		}
	}
	return n, err
}

// Train returns the loss of each step, over all ranks.
func Train(world *dist.Group, build Builder, set Settings) (losses []float64, err error) {
	images, folder, lr := madeImages(), "", cmp.Or(set.LR, 2e-3)
	if set.Data != "" {
		if images, err = folderImages(set.Data); err != nil {
			return nil, err
		}
	}
	if set.Out != "" { // better to fail now than after the training
		if err := os.MkdirAll(set.Out, 0o777); err != nil {
			return nil, err
		}
	}
	if set.Model != "" {
		lr = cmp.Or(set.LR, 1e-4)
		if folder, err = Download(set.Model); err != nil {
			return nil, err
		}
	}
	n, err := Open(world, build, folder, len(images.classes))
	if err != nil {
		return nil, err
	}
	loader, err := data.NewLoader(images.count, images.loaderFor(n), data.LoaderOptions{
		Batch: min(max(set.Batch, world.Size()), images.count), Rank: world.Rank(), Ranks: world.Size(), DropLast: true,
	})
	if err != nil {
		return nil, err
	}
	if world.Rank() == 0 {
		log.Printf("%d images of the classes %q", images.count, images.classes)
	}
	s, params, steps := world.Session(), nn.Params(n.Model), cmp.Or(set.Steps, 3*loader.StepsPerEpoch())
	opt, step, schedule := optim.NewAdamW(params), s.Compile(sherd.FullGraph()), optim.Warmup(steps/10, optim.Cosine(lr, 0, steps-steps/10))
	for b, err := range loader.Batches(0, steps) {
		if err != nil {
			return nil, err
		}
		opt.LR = schedule(b.Step)
		results, err := step.RunAll(func() []*sherd.Tensor {
			x, classes := n.tensors(s, b.Items)
			logits := nn.Call(n.Model, x)
			loss := nn.CrossEntropyWith(logits, classes, nn.CrossEntropyOptions{Smoothing: 0.1})
			loss.Backward()
			optim.ClipNorm(params, 1)
			opt.Step()
			own := sherd.Stack(0, loss.Detach(), logits.ArgMax(1).Equal(classes).Mean())
			return []*sherd.Tensor{world.AllReduce(own.MulScalar(b.Weight), dist.Mean)}
		})
		if err != nil {
			return nil, err
		}
		means := results[0].Floats()
		losses = append(losses, float64(means[0]))
		if world.Rank() == 0 && b.Step%10 == 0 {
			log.Printf("step %d of %d: loss %.4f, accuracy %.0f%%", b.Step, steps, means[0], 100*means[1])
		}
	}
	if set.Out != "" {
		err = n.save(set.Out, folder, world, images.classes)
	}
	return losses, err
}

// save writes a folder like the published one, if there was one, but with the new classes. Every rank calls it.
func (n *Network) save(dir, published string, world *dist.Group, classes []string) error {
	if err := checkpoint.Export(filepath.Join(dir, "model.safetensors"), world, n.Model); err != nil || world.Rank() > 0 {
		return err
	}
	for _, name := range []string{"config.json", "preprocessor_config.json"} {
		content := map[string]any{}
		if published != "" {
			if err := ReadJSON(published, name, &content); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
		}
		if name == "config.json" {
			n.Describe(content, classes)
		}
		text, err := json.MarshalIndent(content, "", "  ")
		if err == nil && len(content) > 0 {
			err = os.WriteFile(filepath.Join(dir, name), text, 0o666)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// tensors makes a batch. Its pixels lie with their colours last, as convolutions like them, so the permutation copies nothing.
func (n *Network) tensors(s *sherd.Session, items []item) (images, classes *sherd.Tensor) {
	var pixels []float32
	var labels []int
	for _, each := range items {
		pixels, labels = append(pixels, each.pixels...), append(labels, each.class)
	}
	return sherd.From(s, pixels, len(items), n.Side, n.Side, 3).Permute(0, 3, 1, 2), sherd.From(s, labels)
}

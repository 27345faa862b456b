package doctor

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"time"

	"github.com/gpufs/gpufs/gpu"
	"github.com/gpufs/gpufs/internal/cli/target"
	"github.com/gpufs/gpufs/internal/cuda"
	"github.com/gpufs/gpufs/internal/cuda/launch"
	"github.com/gpufs/gpufs/internal/text/human"
	"github.com/gpufs/gpufs/kernels"
)

const (
	minCUDAVersion = 12000
	installCure    = "install NVIDIA's driver, version 525 or later; give a container --gpus all"
	resetCure      = "look for Xid errors in dmesg, and reset the GPU or reboot; meanwhile mounts use the CPU"
)

var driverCures = map[int]string{
	cuda.OutOfMemory:       "end other programs on this GPU, or mount with a smaller gpu_memory= or another device=",
	cuda.DeviceUnavailable: "another program has this GPU to itself; use another device=, or nvidia-smi -c DEFAULT",
	cuda.NoDevice:          "check CUDA_VISIBLE_DEVICES, run nvidia-modprobe -u -c0, or give the container --gpus all",
	cuda.SystemNotReady:    "start nvidia-fabricmanager",
	cuda.DriverMismatch:    "the kernel's module and libcuda differ in version; reboot",
}

func gpuProblem(check string, err error) Finding {
	if errors.Is(err, cuda.ErrTooOld) {
		return Finding{check, Note, err.Error(), "mounts use the CPU; to use a newer GPU, name it with device="}
	}
	if errors.Is(err, cuda.ErrExclusive) {
		f := problem(check, err)
		f.Status, f.Detail = Note, f.Detail+": it was not tested, and engine=auto uses the CPU"
		return f
	}
	if failure, ok := errors.AsType[*cuda.Error](err); ok {
		return Finding{check, Problem, err.Error(), cmp.Or(driverCures[failure.Code], resetCure)}
	}
	f := problem(check, err)
	f.Cure = cmp.Or(f.Cure, resetCure)
	return f
}

// withDriverTimeout runs a check on a thread of its own, and gives up on a driver that hangs. It waits as long as gpu.Open does,
// because a driver that compiles the kernels on a busy machine is slow, and needs no reset.
func withDriverTimeout(check string, run func() []Finding) []Finding {
	done := make(chan []Finding, 1)
	go func() {
		runtime.LockOSThread()
		done <- run()
	}()
	select {
	case findings := <-done:
		return findings
	case <-time.After(5 * time.Minute):
		return []Finding{{check, Problem, "the driver does not answer", resetCure}}
	}
}

func checkGPUs() []Finding {
	count := make(chan int, 1)
	findings := withDriverTimeout("driver", func() []Finding {
		f, devices := checkDriver()
		count <- devices
		return []Finding{f}
	})
	if findings[0].Status == OK {
		for device := range <-count {
			name := fmt.Sprint("GPU ", device)
			findings = append(findings, withDriverTimeout(name, func() []Finding { return checkGPU(name, device) })...)
		}
	}
	return findings
}

// checkGPUsOfMounts finds the daemons that have lost their GPU for good. The other checks pass in that case, because they
// run in a new process. checkMount reports a daemon that cannot be reached.
func checkGPUsOfMounts(mounts []target.OwnMount) (findings []Finding) {
	for _, m := range mounts {
		if m.Err != nil || !m.Daemon.Status.Engine.NeedsRemount {
			continue
		}
		f := problem("mount's GPU", fmt.Errorf("the daemon of %s has lost its GPU, and uses the CPU: %s", m.Point, m.Daemon.Status.Engine.Problem))
		f.Cure += "; if the error returns, look for Xid errors in dmesg"
		findings = append(findings, f)
	}
	return findings
}

func checkDriver() (f Finding, devices int) {
	const check = "driver"
	version, devices, err := cuda.DriverInfo()
	supports := fmt.Sprintf("for CUDA %d.%d", version/1000, version%1000/10)
	module, _ := os.ReadFile("/proc/driver/nvidia/version") // Some platforms do not have this file.
	if release := regexp.MustCompile(`\d{3,}\.[\d.]+`).Find(module); release != nil {
		supports = fmt.Sprintf("version %s, %s", release, supports)
	}
	switch {
	case errors.Is(err, cuda.ErrNoDriver) && !hasNVIDIACard():
		return Finding{check, Note, "there is no NVIDIA GPU or driver, so mounts compress on the CPU", ""}, 0
	case errors.Is(err, cuda.ErrNoDriver):
		return Finding{check, Problem, "there is an NVIDIA GPU, but " + err.Error(), installCure}, 0
	case version != 0 && version < minCUDAVersion:
		return Finding{check, Problem, "it is " + supports + ", which is too old", installCure}, 0
	case err != nil:
		return gpuProblem(check, err), 0
	}
	return Finding{check, OK, fmt.Sprintf("%s; GPUs: %d", supports, devices), ""}, devices
}

func hasNVIDIACard() bool {
	const nvidia, displayClass = "0x10de", "0x03"
	devices, _ := filepath.Glob("/sys/bus/pci/devices/*") // The pattern is valid.
	for _, device := range devices {
		vendor, _ := os.ReadFile(device + "/vendor")
		class, _ := os.ReadFile(device + "/class")
		if strings.HasPrefix(string(vendor), nvidia) && strings.HasPrefix(string(class), displayClass) {
			return true
		}
	}
	return false
}

func checkGPU(name string, device int) []Finding {
	context, err := cuda.Open(device, kernels.PTX())
	if err != nil {
		return []Finding{gpuProblem(name, err)}
	}
	card := context.Card()
	free, total, memoryErr := cuda.Memory()
	program, err := launch.Load(context)
	if err := errors.Join(memoryErr, err, context.Close()); err != nil {
		return []Finding{gpuProblem(name, err)}
	}
	var occupancy []string
	for _, c := range launch.Codecs {
		occupancy = append(occupancy, fmt.Sprintf("%v %s and %s", c, program.Encode[c].Occupancy(), program.Decode[c].Occupancy()))
	}
	findings := []Finding{
		{name, OK, fmt.Sprintf("%s, with %d multiprocessors of %s shared memory",
			card.Name, card.Multiprocessors, human.Bytes(int64(card.SharedMemory))), ""},
		{name + " memory", OK, fmt.Sprintf("%s free of %s; a mount uses %s",
			human.Bytes(int64(free)), human.Bytes(int64(total)), human.Bytes(gpu.DefaultMemory)), ""},
		{name + " occupancy", OK, "thread blocks x threads on a multiprocessor, to encode and decode: " + strings.Join(occupancy, ", "), ""},
	}
	engine, err := gpu.Open(gpu.Options{Device: device})
	if err == nil {
		err = engine.Close()
	}
	if err != nil {
		return append(findings, gpuProblem(name+" self-test", err))
	}
	return append(findings, Finding{name + " self-test", OK, "the CPU can decode what the kernels of each codec wrote", ""})
}

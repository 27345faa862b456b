package main

import (
	"fmt"
	"go/types"
	"iter"
	"strings"
)

// checkExports reports each exported name of a public package whose type mentions a type of an internal package. A program
// outside the module can use such a type's fields and methods, so they could never change again.
func (c *checker) checkExports(m module) error {
	for _, listed := range m.packages {
		if !strings.HasPrefix(listed.ImportPath, modulePrefix) || isInternal(listed.ImportPath) || len(listed.GoFiles) == 0 {
			continue
		}
		pkg, err := m.imports.Import(listed.ImportPath)
		if err != nil {
			return fmt.Errorf("loading %s: %w", listed.ImportPath, err)
		}
		for _, name := range pkg.Scope().Names() {
			if object := pkg.Scope().Lookup(name); object.Exported() && pkg.Name() != "main" {
				search := exportSearch{checker: c, pkg: pkg, seen: map[types.Type]bool{}, root: object}
				search.visit(object.Type(), pkg.Name()+"."+name)
			}
		}
	}
	return nil
}

func isInternal(path string) bool { return strings.HasPrefix(path, modulePrefix+"internal/") }

// exportSearch walks all that another module can reach from one exported name.
type exportSearch struct {
	*checker
	pkg  *types.Package
	root types.Object
	seen map[types.Type]bool
}

// visit takes a type, and the name through which it was reached.
func (s exportSearch) visit(t types.Type, name string) {
	switch t := types.Unalias(t).(type) {
	case *types.Named:
		s.visitNamed(t, name)
	case *types.Map:
		s.visit(t.Key(), name)
		s.visit(t.Elem(), name)
	case interface{ Elem() types.Type }:
		s.visit(t.Elem(), name)
	case *types.Signature:
		for _, list := range []*types.Tuple{t.Params(), t.Results()} {
			for v := range list.Variables() {
				s.visit(v.Type(), name)
			}
		}
	case *types.Struct:
		for field := range t.Fields() {
			if field.Exported() || field.Embedded() {
				s.visit(field.Type(), name+"."+field.Name())
			}
		}
	case *types.Interface:
		s.visitMethods(t.Methods(), name)
	}
}

func (s exportSearch) visitNamed(t *types.Named, name string) {
	for argument := range t.TypeArgs().Types() {
		s.visit(argument, name)
	}
	declared := t.Obj()
	if declared.Pkg() != nil && isInternal(declared.Pkg().Path()) {
		s.violations = append(s.violations, fmt.Sprintf("%s exposes the internal type %s.%s; do not export it (see internal/private)",
			name, declared.Pkg().Name(), declared.Name()))
		return
	}
	// Any other exported type has a search of its own.
	if s.seen[t] || declared.Pkg() != s.pkg || declared.Exported() && declared != s.root {
		return
	}
	s.seen[t] = true
	s.visit(t.Underlying(), name)
	s.visitMethods(t.Methods(), name)
}

func (s exportSearch) visitMethods(methods iter.Seq[*types.Func], name string) {
	for method := range methods {
		if method.Exported() {
			s.visit(method.Type(), name+"."+method.Name())
		}
	}
}

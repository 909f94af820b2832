! Hands real descriptors to a callback, and checks what the callback has done through them.
module sections
  use iso_c_binding
  implicit none

  abstract interface
    subroutine any_array(a) bind(c)
      type(*), dimension(..) :: a
    end subroutine
    subroutine pointer_array(a) bind(c)
      import
      real(c_double), pointer :: a(:, :)
    end subroutine
    subroutine allocatable_array(a) bind(c)
      import
      real(c_double), allocatable :: a(:)
    end subroutine
  end interface

contains

  ! The callback is to reverse the order of the section's elements. Returns how many of the array's are wrong.
  integer(c_int) function pass_section(callback) bind(c) result(wrong)
    procedure(pointer_array) :: callback
    real(c_double), target :: a(-3:7, 5:13)
    real(c_double) :: expected(-3:7, 5:13)
    real(c_double), pointer :: section(:, :)
    integer :: i, j
    forall (i=-3:7, j=5:13) a(i, j) = 100*i + j
    expected = a
    expected(7:-2:-3, 6:12:2) = a(-2:7:3, 12:6:-2)
    section(-5:, 3:) => a(7:-2:-3, 6:12:2)
    call callback(section)
    wrong = count(a /= expected)
    nullify (section)
    call callback(section)
  end function

  subroutine pass_types(callback) bind(c)
    procedure(any_array) :: callback
    type, bind(c) :: pair
      integer(c_int) :: number
      real(c_float) :: weight
    end type
    integer(c_int16_t) :: shorts(3) = [1_c_int16_t, 2_c_int16_t, 3_c_int16_t]
    complex(c_float_complex) :: number = (1, 2)
    logical(c_bool) :: flags(2) = [.true._c_bool, .false._c_bool]
    character(kind=c_char, len=3) :: words(2) = ["abc", "def"]
    type(pair) :: pairs(1) = [pair(1, 2)]
    call callback(shorts(3:1:-2))
    call callback(shorts(3:2))
    call callback(number)
    call callback(flags)
    call callback(words)
    call callback(pairs)
  end subroutine

  subroutine pass_kinds(callback) bind(c)
    procedure(any_array) :: callback
    character(kind=selected_char_kind("ISO_10646"), len=2) :: wide(2) = ["ab", "cd"]
    call callback(int([-1, 2], c_int8_t))
    call callback(int([-1, 2], c_int32_t))
    call callback(int([-1, 2], c_int64_t))
    call callback(real([-1, 2], c_float))
    call callback(real([-1, 2], c_double))
    call callback(cmplx([-1, 2], kind=c_double))
    call callback([.true., .false.])
    call callback(wide)
  end subroutine

  subroutine pass_shapes(callback) bind(c)
    procedure(any_array) :: callback
    integer(c_int) :: a(3, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 3), i
    a = reshape([(i, i=1, 9)], shape(a))
    call callback(a(3:1:-2, :, :, :, :, :, :, :, :, :, :, :, :, :, :))
    call pass_assumed_size(a)
  contains
    subroutine pass_assumed_size(b)
      integer(c_int) :: b(3, *)
      call callback(b)
    end subroutine
  end subroutine

  subroutine pass_empty(callback) bind(c)
    procedure(allocatable_array) :: callback
    real(c_double), allocatable :: d(:)
    allocate (d(2:0))
    call callback(d)
  end subroutine

  subroutine pass_long_doubles(callback) bind(c)
    procedure(any_array) :: callback
    real(c_long_double) :: reals(-1:1, 4:5)
    complex(c_long_double_complex) :: complexes(-1:1, 4:5)
    call callback(reals)
    call callback(complexes)
  end subroutine
end module
